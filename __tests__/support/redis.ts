import { randomUUID } from 'node:crypto';
import { afterAll, afterEach, beforeAll } from '@jest/globals';
import { redisStore } from 'sessionward/redis';
import { describeWith } from './programs.js';
import { connect } from './redis-clients.js';
import { REDIS_SERVER, startRedis } from './redis-server.js';

export { startCluster, startRedis, until } from './redis-server.js';

export const LIBRARIES = ['node-redis', 'ioredis'];

export const describeRedis = (name, body) => describeWith(REDIS_SERVER, name, body);

/**
 * Runs a server for the enclosing `describe`. Stores that one test opens share a prefix that no
 * other test has, and each has its own client, so they act as the instances of one app.
 *
 * @example
 * describeRedis('on two instances', () => {
 *   const redis = useRedis();
 *   test('…', async () => {
 *     const one = testRegistry({ store: await redis.store() });
 *     const two = testRegistry({ store: await redis.store({ library: 'ioredis' }) });
 *   });
 * });
 */
export function useRedis(start = startRedis) {
  const cleanups = [];
  const redis = {
    server: undefined,
    prefix: `${randomUUID()}:`,
    async client(library = 'node-redis', options = {}) {
      const { client, disconnect } = await connect(library, redis.server, options);
      cleanups.push(disconnect);
      return client;
    },
    /** The long default time limit keeps a loaded machine from looking like an outage. */
    async store({ library, clientOptions, client, ...options } = {}) {
      client ??= await redis.client(library, clientOptions);
      const store = redisStore({ client, prefix: redis.prefix, timeoutMs: 10_000, ...options });
      cleanups.push(() => store.close());
      return store;
    },
  };

  beforeAll(async () => void (redis.server = await start()), 60_000);
  afterEach(async () => {
    for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
    redis.prefix = `${randomUUID()}:`;
  });
  afterAll(() => redis.server?.close());
  return redis;
}
