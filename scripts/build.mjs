import { execSync } from 'node:child_process';
import { readFileSync, rmSync } from 'node:fs';
import { posix } from 'node:path';
import { build } from 'esbuild';

/** Holds `StoreUnavailableError`, which must be one class for all the entry points. */
const CONTRACT = 'store/contract';
const ENTRY_POINTS = ['index', 'store/redis/index', 'harness/cli', CONTRACT];

const { dependencies, peerDependencies } = JSON.parse(readFileSync('package.json', 'utf8'));
const licence = readFileSync('node_modules/unbash/LICENSE', 'utf8');

rmSync('dist', { recursive: true, force: true });
execSync('tsc --project lib', { stdio: 'inherit' });

// One file loads several times faster than many. It also takes in unbash, which is ESM-only.
for (const entry of ENTRY_POINTS) {
  const shareContract = (plugin) =>
    plugin.onResolve({ filter: /\/contract\.js$/ }, () => ({
      path: `./${posix.relative(posix.dirname(entry), CONTRACT)}.js`,
      external: true,
    }));
  await build({
    entryPoints: [`lib/${entry}.ts`],
    outfile: `dist/${entry}.js`,
    bundle: true,
    format: 'cjs',
    platform: 'node',
    target: 'node20',
    external: Object.keys({ ...dependencies, ...peerDependencies }),
    plugins: [{ name: 'share-contract', setup: shareContract }],
    preserveSymlinks: true,
    banner: entry === 'index' ? { js: `/*! Bundles unbash.\n\n${licence}*/` } : {},
  });
}
