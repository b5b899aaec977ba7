import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, writeFileSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { root, scratchFolder } from '../../support/package.js';
import { untilListening } from '../../support/ports.js';

const CERTIFICATE =
  'req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1 -keyout key.pem -out cert.pem';

/** Runs nginx on the README's own configuration, with these ports and a new certificate. */
export async function startProxy(port, instances) {
  const folder = scratchFolder();
  chmodSync(folder, 0o755);
  execFileSync('openssl', CERTIFICATE.split(' '), { cwd: folder, stdio: 'ignore' });
  const readme = readFileSync(join(root, 'examples/streamer/README.md'), 'utf8');
  const site = /```nginx\n([^`]+)```/
    .exec(readme)[1]
    .replace('listen 443', `listen 127.0.0.1:${port}`)
    .replace(/127\.0\.0\.1:300([12])\b/g, (_, number) => new URL(instances[number - 1].url).host);
  const temporary = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'];
  writeFileSync(
    join(folder, 'nginx.conf'),
    `daemon off; pid nginx.pid; events {}
     http {
       access_log off;
       ${temporary.map((kind) => `${kind}_temp_path ${kind};`).join(' ')}
       ${site}
     }`,
  );
  const nginx = spawn('nginx', ['-p', folder, '-c', 'nginx.conf', '-e', 'stderr'], {
    stdio: 'ignore',
  });
  await untilListening(nginx, port);
  return async () => nginx.kill() && (await once(nginx, 'exit'));
}
