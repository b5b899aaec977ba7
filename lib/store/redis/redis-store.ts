import * as z from 'zod';
import { parseOptions, timerMs } from '../../options.js';
import type { Store } from '../contract.js';
import { remoteSizeOptions, shareOpener, type StoreSizes } from '../sizes.js';
import { Bus } from './bus.js';
import { driverFor, isRedisClient, type RedisClient } from './client.js';
import { RedisCounters } from './counters.js';
import { withFormat1 } from './format-1/index.js';
import { Items } from './items.js';
import { Link } from './link.js';
import { RedisLogs } from './logs.js';
import { RedisRecords } from './records.js';

export interface RedisStoreOptions extends StoreSizes {
  /** Your own client, cluster or sentinel, from node-redis or ioredis. You connect and close it. */
  client: RedisClient;
  /** Starts each key and channel. Apps that share a Redis need one each. Default: `sessionward:`. */
  prefix?: string;
  /** How long an operation waits for Redis before its part carries on without it. Default: 500. */
  timeoutMs?: number;
}

const schema = z.strictObject({
  client: z.custom<RedisClient>(
    isRedisClient,
    'expected a client or cluster from redis 5+ or ioredis 5+, and not a promise or a pool',
  ),
  prefix: z
    .string()
    .regex(/^[^{}]*$/, 'expected no braces, since the store sets its own hash tags')
    .default('sessionward:'),
  timeoutMs: timerMs.default(500),
  ...remoteSizeOptions,
});

/**
 * Keeps a registry's state in Redis 7+, Valkey or a Cluster, so that several instances act as one.
 *
 * @example
 * const client = await createClient({ url }).on('error', console.error).connect();
 * const registry = createRegistry({ store: redisStore({ client }) });
 */
export function redisStore(options: RedisStoreOptions): Store {
  const { client, prefix, timeoutMs, ...sizes } = parseOptions('redisStore', schema, options);
  const driver = driverFor(client);
  const link = new Link(driver, prefix, timeoutMs);
  const counters = new RedisCounters(link, sizes.maxCounters);
  const bus = new Bus(link, driver);
  const items = new Items(link);
  const logs = new RedisLogs(link, bus, items, sizes.maxLogBytes);

  const store: Store & { counters: RedisCounters } = {
    shared: true,
    counters,
    logs,
    records: shareOpener(sizes, (name, limits) => new RedisRecords(link, items, name, limits)).open,
    dropSession(owner, session, tenant) {
      logs.dropSession(owner, session, tenant);
      return items.dropSession(owner, session, tenant);
    },
    publish: (channel, message) => bus.publish(JSON.stringify(channel), message),
    subscribe: (channel, listener) => bus.subscribe(JSON.stringify(channel), listener),
    async clear() {
      logs.clear();
      await items.clear();
    },
    watchOutages: (listener) => void link.servers.outageListeners.push(listener),
    async close() {
      await logs.close();
      // The app may destroy its client next, with whatever is still on the way.
      await link.settled();
      await items.settle().catch(() => {});
      bus.close();
      link.servers.close();
    },
  };
  return withFormat1(store, link, prefix);
}
