import { expect, test } from '@jest/globals';
import { describeRedis, until, useRedis } from '../../support/redis.js';

const terms = { kind: 'bytes', maxBytes: 1e9, ttlMs: 600_000 };

describeRedis('a store full of finished answers', () => {
  const redis = useRedis();

  async function setUp() {
    const open = async () => (await redis.store({ maxLogBytes: 1_000_000 })).logs;
    const [writing, filling] = [await open(), await open()];
    async function begin(logs, owner, bytes) {
      const writer = logs.at(owner, 'k', Date.now).open(terms);
      writer.append(Buffer.alloc(bytes));
      await writer.flush();
      await logs.usage(0);
      return writer;
    }
    async function fill() {
      for (let user = 0; user < 120; user += 1)
        await (await begin(filling, `principal:${user}`, 10_000)).end();
      await filling.usage(0);
    }
    const stateOf = async (owner) => (await filling.at(owner, 'k', Date.now).read(Infinity))?.state;
    return {
      start: (...args) => begin(writing, ...args),
      fill,
      stateOf,
      settle: () => writing.usage(0),
    };
  }

  test('spares a longer one that is still being written, until it ends', async () => {
    const { start, fill, stateOf } = await setUp();
    const running = await start('principal:alice', 200_000);
    await fill();
    expect(await stateOf('principal:alice')).toBe('open');

    await running.end();
    await start('principal:bob', 50_000);
    await until(async () => (await stateOf('principal:alice')) === undefined);
  });

  test('spares one that grows a little at a time, up to half of the room', async () => {
    const { start, fill, stateOf, settle } = await setUp();
    await fill();
    const running = await start('principal:alice', 50_000);
    for (let step = 0; step < 8; step += 1) {
      running.append(Buffer.alloc(50_000));
      await running.flush();
      await settle();
    }
    expect(await stateOf('principal:alice')).toBe('open');
  });

  test('keeps no large event of an open log that it has evicted', async () => {
    const { logs } = await redis.store({ maxLogBytes: 1_000_000 });
    for (let call = 0; call < 10; call += 1) {
      const writer = logs.at('alice', `k${call}`, Date.now).open({ ...terms, kind: 'events' });
      writer.append(Buffer.alloc(300_000));
      await writer.flush();
    }
    await logs.usage(0);
    expect(await redis.server.command('KEYS', `${redis.prefix}*:content`)).toHaveLength(3);
  });

  test('keeps half of its room from those that never finish', async () => {
    const { start, fill, stateOf } = await setUp();
    const owners = ['a', 'b', 'c', 'd'];
    for (const owner of owners) await start(owner, 200_000);
    await fill();
    const states = await Promise.all(owners.map(stateOf));
    expect(states.filter((state) => state === 'open').length).toBeLessThanOrEqual(2);
  });
});
