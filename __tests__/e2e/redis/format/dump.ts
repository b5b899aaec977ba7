import { once } from 'node:events';
import { createRegistry } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { buildApp } from '../app.js';
import { clientOf } from '../client.js';

/** The registry's clock stands still, so only the instants of Redis's own clock grow old. */
const NOW = 1_500_000_000_000;

/** Serves the app in this process, on the store's default prefix. */
export async function serveOn(client, name) {
  const store = redisStore({ client, timeoutMs: 10_000 });
  const registry = createRegistry({ store, now: () => NOW });
  const server = buildApp({ name, registry, report() {} }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  return {
    registry,
    ...clientOf(() => `http://127.0.0.1:${server.address().port}`),
    close: () => (server.close().closeAllConnections(), registry.close()),
  };
}

/** Every key, through an ioredis client, with its bytes as Latin-1 text. */
export async function dump(client) {
  const read = {
    string: ['GET'],
    hash: ['HGETALL'],
    set: ['SMEMBERS'],
    zset: ['ZRANGE', 0, -1, 'WITHSCORES'],
  };
  const keys = [];
  for (const key of (await client.keys('*')).sort()) {
    const type = await client.type(key);
    const [command, ...rest] = read[type];
    const reply = await client.evalBuffer(
      'return redis.call(unpack(ARGV))',
      0,
      command,
      key,
      ...rest,
    );
    const values = [reply].flat().map((bytes) => bytes.toString('latin1'));
    keys.push({ key, type, ttlMs: await client.pttl(key), values });
  }
  return { dumpedAt: Date.now(), keys };
}

/** Puts the keys back as if they had been dumped just now. */
export async function restore(client, { dumpedAt, keys }) {
  const write = { string: 'SET', hash: 'HSET', set: 'SADD', zset: 'ZADD' };
  const age = Date.now() - dumpedAt;
  const renew = (text) => text.replace(/(?<=^|"expiresAt":)\d{13}\b/, (instant) => +instant + age);
  for (const { key, type, ttlMs, values } of keys) {
    const texts = key.includes(':record:') ? values : values.map(renew);
    const args = texts.map((text) => Buffer.from(text, 'latin1'));
    // ZADD takes each score before its member.
    await client.call(write[type], key, ...(type === 'zset' ? args.reverse() : args));
    await client.pexpire(key, ttlMs);
  }
}
