import { afterEach, expect, test } from '@jest/globals';
import { redisStore } from 'sessionward/redis';
import { login, MINUTE, setUp } from '../../mcp/support/router.js';
import { open } from '../../mcp/support/wire.js';
import { connect } from '../../support/redis-clients.js';
import { describeRedis, until, useRedis } from '../../support/redis.js';
import { TIMEOUT_MS } from './fleet.js';

describeRedis('the end of an MCP session on Redis', () => {
  const redis = useRedis();
  const instances = [];

  afterEach(async () => {
    for (const { registry, disconnect } of instances.splice(0)) {
      await registry.close();
      await disconnect();
    }
  });

  /** A `deaf` instance hears no message from the others. */
  async function start(ends, { deaf = false } = {}) {
    const { client, disconnect } = await connect('node-redis', { port: redis.server.port });
    const store = redisStore({ client, prefix: redis.prefix, timeoutMs: TIMEOUT_MS });
    if (deaf) store.subscribe = () => ({ ready: Promise.resolve(), cancel() {} });
    const instance = await setUp({ store, onSessionEnd: ({ sessionId }) => ends.push(sessionId) });
    instances.push({ ...instance, disconnect });
    return instance;
  }

  test('forget reports live and sleeping sessions once, and holds where its news is lost', async () => {
    const ends = [];
    const [holder, admin] = [await start(ends, { deaf: true }), await start(ends)];
    const asleep = await open(holder.url, login('ann'));
    holder.clock.advance(30 * MINUTE);
    const [live, other] = [
      await open(holder.url, login('ann')),
      await open(holder.url, login('bob')),
    ];
    // This settles the holder's accounts, from which the other instance lists the sessions.
    await holder.registry.snapshot();
    // The other has served no request, so it needs the accounts of the router's paths too.
    const client = await redis.client();
    await until(async () => (await client.keys(`${redis.prefix}*mcp-tags*entries`)).length > 0);

    await admin.registry.forget({ principal: 'ann' });
    expect(new Set(ends)).toEqual(new Set([asleep.id, live.id]));
    expect([await asleep.status(), await live.status(), await other.status()]).toEqual([
      404, 404, 200,
    ]);
    await holder.registry.close();
    expect(ends).toHaveLength(2);
  });
});
