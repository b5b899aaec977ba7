// Usage: npm run test:mcp-clients
// Installs the pinned clients, then runs them with an empty environment, in a network namespace that
// holds only loopback.
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const here = import.meta.dirname;
if (process.platform !== 'linux')
  throw new Error('test:mcp-clients needs Linux network namespaces.');
execFileSync('npm', ['ci', '--ignore-scripts', '--no-audit', '--no-fund'], {
  cwd: here,
  stdio: 'inherit',
});

const HOME = mkdtempSync(join(tmpdir(), 'sessionward-mcp-clients-'));
try {
  const namespace = process.getuid() === 0 ? ['--net'] : ['--net', '--map-root-user'];
  const shell = ['sh', '-c', 'ip link set lo up && exec "$0" "$@"'];
  const tests = ['--import', 'tsx', '--test', '--test-reporter=spec', join(here, 'clients.mjs')];
  const { status } = spawnSync('unshare', [...namespace, ...shell, process.execPath, ...tests], {
    cwd: join(here, '../../..'),
    env: { HOME, PATH: '/usr/sbin:/usr/bin:/sbin:/bin' },
    stdio: 'inherit',
  });
  process.exitCode = status ?? 1;
} finally {
  rmSync(HOME, { recursive: true, force: true });
}
