import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { createClient } from 'redis';

export async function freePort() {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return port;
}

const clients = [];

/** The microseconds of CPU that this process's Redis servers have used. */
export async function redisCpu() {
  let seconds = 0;
  for (const client of clients) {
    const info = await client.info('cpu');
    for (const [, each] of info.matchAll(/used_cpu_(?:sys|user):([\d.]+)/g))
      seconds += Number(each);
  }
  return seconds * 1e6;
}

/** A client of a new redis-server, which ends with this process. */
export async function startRedis() {
  const port = await freePort();
  const server = spawn('redis-server', ['--bind', '127.0.0.1', '--port', port, '--save', '']);
  process.on('exit', () => server.kill());
  await new Promise((resolve, reject) => {
    server.stdout.on('data', (line) => line.includes('Ready to accept') && resolve());
    server.on('error', reject).on('exit', () => reject(new Error('redis-server did not start.')));
  });
  clients.push(await createClient({ url: `redis://127.0.0.1:${port}` }).connect());
  return clients.at(-1);
}
