import { expect, jest, test } from '@jest/globals';
import { describeRedis, useRedis } from '../../../support/redis.js';
import { dump, restore } from './dump.js';

const ttlMs = 60_000;
const YEAR = 365 * 86_400_000;

describeRedis('a dump', () => {
  const redis = useRedis();

  test('moves its instants on by its age, and leaves the data alone', async () => {
    const [store, client] = [await redis.store(), await redis.client('ioredis')];
    const records = store.records('test', { maxEntries: 9 });
    const log = store.logs.at('alice', 'k', Date.now);
    const charge = { owner: 'alice', key: 'k', cost: 1, limit: 9, windowMs: ttlMs };
    await records.write('alice', 'k', { session: 's', ttlMs }, 0);
    await store.counters.charge(charge, 0);
    const writer = log.open({ kind: 'events', maxBytes: 999, ttlMs });
    writer.append('1800000000000');
    await writer.end();
    await Promise.all([records.usage(0), store.logs.usage(0)]);

    const dumped = await dump(client);
    const clock = jest.spyOn(Date, 'now').mockReturnValue(dumped.dumpedAt + YEAR);
    await restore(client, dumped).finally(() => clock.mockRestore());

    const scoreIn = async (name) =>
      Number((await client.zrange(`${redis.prefix}v2:{0}:${name}`, 0, 0, 'WITHSCORES'))[1]);
    expect((await scoreIn('session:["alice","s"]')) / 1000).toBeGreaterThan(dumped.dumpedAt + YEAR);
    expect(await scoreIn('test:records:expiries')).toBeGreaterThan(dumped.dumpedAt + YEAR);
    const tally = await store.counters.charge(charge, 0);
    expect([tally.count, tally.resetAt > YEAR]).toEqual([2, true]);
    expect((await log.read(0)).chunks.map(String)).toEqual(['1800000000000']);
  });
});
