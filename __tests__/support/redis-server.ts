import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';

/** Set `REDIS_SERVER` to test another build, such as `valkey-server`. */
export const REDIS_SERVER = process.env.REDIS_SERVER ?? 'redis-server';

const SLOTS = 16_384;

/** Starts a server on a free loopback port. It keeps its data over `stop` and `start`. */
export async function startRedis({ cluster = false, options = [], sentinel = '' } = {}) {
  const dir = await mkdtemp(join(tmpdir(), 'sessionward-redis-'));
  for (let attempt = 1; ; attempt++) {
    const [port, busPort] = await freePorts(2);
    const args = ['--bind', '127.0.0.1', '--port', port, '--dir', dir, '--save', ''];
    if (cluster) args.push('--cluster-enabled', 'yes', '--cluster-port', busPort);
    args.push(...options);
    if (sentinel) {
      await writeFile(join(dir, 'sentinel.conf'), sentinel);
      args.unshift(join(dir, 'sentinel.conf'), '--sentinel');
    }
    const server = controlsFor(args.map(String), port, dir);
    try {
      await server.start();
      return { ...server, busPort };
    } catch (error) {
      // Another test may have taken the port in the meantime.
      if (attempt === 3) throw error;
    }
  }
}

/** Three masters, each with a third of the slots. */
export async function startCluster(options = []) {
  const nodes = await Promise.all([0, 1, 2].map(() => startRedis({ cluster: true, options })));
  const edge = (index) => Math.round((index * SLOTS) / nodes.length);
  for (const [index, node] of nodes.entries()) {
    await node.command('CLUSTER', 'ADDSLOTSRANGE', edge(index), edge(index + 1) - 1);
    await node.command('CLUSTER', 'SET-CONFIG-EPOCH', index + 1);
  }
  for (const [index, node] of nodes.entries()) {
    const next = nodes[(index + 1) % nodes.length];
    await node.command('CLUSTER', 'MEET', '127.0.0.1', next.port, next.busPort);
  }
  const formed = async (node) => /cluster_state:ok/.test(await node.command('CLUSTER', 'INFO'));
  await until(async () => (await Promise.all(nodes.map(formed))).every(Boolean));
  return { nodes, close: () => Promise.all(nodes.map((node) => node.close())) };
}

/** Polls for a state that sends no event, and resolves to the first truthy result. */
export async function until(check) {
  const deadline = Date.now() + 40_000;
  for (let failure; ; await sleep(20)) {
    try {
      const result = await check();
      if (result) return result;
    } catch (error) {
      failure = error;
    }
    if (Date.now() > deadline) throw new Error(`Never held: ${check}`, { cause: failure });
  }
}

function controlsFor(args, port, dir) {
  let child;

  async function command(name, ...rest) {
    const admin = new Redis({ host: '127.0.0.1', port, retryStrategy: null }).on('error', () => {});
    try {
      return await admin.call(name, ...rest);
    } finally {
      admin.disconnect();
    }
  }

  async function kill() {
    if (child.exitCode !== null || child.signalCode !== null) return;
    child.kill('SIGKILL');
    await once(child, 'exit');
  }

  return {
    port,
    url: `redis://127.0.0.1:${port}`,
    command,
    start: () =>
      new Promise((resolve, reject) => {
        let log = '';
        child = spawn(REDIS_SERVER, args, { stdio: ['ignore', 'pipe', 'inherit'] });
        child.on('error', reject);
        child.on('exit', () => reject(new Error(`${REDIS_SERVER} did not start:\n${log}`)));
        child.stdout.on(
          'data',
          (chunk) => /Ready to accept|\+monitor/.test((log += chunk)) && resolve(),
        );
      }),
    async stop() {
      await command('SAVE');
      await kill();
    },
    /** Leaves connections open and unanswered, as a server does that is very slow. */
    freeze: () => child.kill('SIGSTOP'),
    thaw: () => child.kill('SIGCONT'),
    async close() {
      await kill();
      await rm(dir, { recursive: true, force: true });
    },
  };
}

async function freePorts(count) {
  const holders = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'));
  await Promise.all(holders.map((holder) => once(holder, 'listening')));
  const ports = holders.map((holder) => holder.address().port);
  await Promise.all(holders.map((holder) => once(holder.close(), 'close')));
  return ports;
}
