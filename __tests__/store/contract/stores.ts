import { describe } from '@jest/globals';
import { memoryStore } from 'sessionward';
import { describeRedis, startCluster, until, useRedis } from '../../support/redis.js';

/**
 * Declares the same tests for each store. In them, `open()` gives two instances' views of one empty
 * store, `now()` is the registry's clock, and `pass(ms)` lets that long go by on the store's.
 */
export function describeEachStore(declareTests) {
  describe('memory', () => {
    let now = 1000;
    const open = (sizes) => Array(2).fill(memoryStore(sizes));
    declareTests({ open, now: () => now, pass: (ms) => (now += ms) });
  });

  describeRedis('one Redis server', () => {
    const redis = useRedis();
    describe.each([
      ['node-redis', { RESP: 3 }],
      ['node-redis', { RESP: 2, keyPrefix: 'app:', database: 2, disableOfflineQueue: true }],
      ['ioredis', { protocol: 3, replyMapping: 'resp3', enableOfflineQueue: false }],
      ['ioredis', { protocol: 2, keyPrefix: 'app:', stringNumbers: true, lazyConnect: true }],
      ['ioredis', { enableAutoPipelining: true, db: 3 }],
    ])('%s with %j', (library, clientOptions) => {
      declareTests(onRedis(redis, { library, clientOptions }));
    });
  });

  describeRedis('a three-node Cluster', () => {
    const redis = useRedis(startCluster);
    describe.each([
      ['node-redis', {}],
      ['node-redis', { keyPrefix: 'app:' }],
      ['ioredis', {}],
      ['ioredis', { keyPrefix: 'app:' }],
    ])('%s with %j', (library, clientOptions) => {
      declareTests(onRedis(redis, { library, clientOptions }));
    });
  });
}

function onRedis(redis, options) {
  return {
    open: (sizes) => Promise.all([0, 1].map(() => redis.store({ ...options, ...sizes }))),
    // Far from Redis's own clock, which must not matter.
    now: () => 1000,
    async pass(ms) {
      const end = Date.now() + ms + 1;
      await until(() => Date.now() > end);
    },
  };
}
