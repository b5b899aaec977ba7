import { expect, test } from '@jest/globals';
import { describeRedis, useRedis } from '../../support/redis.js';
import { startStreamer } from './start-streamer.js';

describeRedis('the streamer with REDIS_URL', () => {
  const redis = useRedis();

  test('two instances share keys, and a child stays on its own', async () => {
    const settings = { REDIS_URL: redis.server.url };
    const [one, two] = [await startStreamer(settings), await startStreamer(settings)];
    const { path, send, events } = await one.newSession();
    await send('A note', 'one');
    await events.next('done');
    expect(events.calls().map(({ ok }) => ok)).toEqual([false, true, true]);

    const retry = await two.call('POST', `${path}/input`, {
      input: 'A note',
      idempotencyKey: 'one',
    });
    expect(retry).toMatchObject({ status: 202, body: { turn: 1 } });
    expect((await two.call('GET', path)).status).toBe(404);

    one.server.kill();
    expect(await one.closed).toEqual([0, null]);
  });
});
