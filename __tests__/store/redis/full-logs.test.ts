import { describe, expect, jest, test } from '@jest/globals';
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

  test('spares one that grows a little at a time, up to a third of the room', async () => {
    const { start, fill, stateOf, settle } = await setUp();
    await fill();
    const running = await start('principal:alice', 50_000);
    for (let step = 0; step < 5; step += 1) {
      running.append(Buffer.alloc(50_000));
      await running.flush();
      await settle();
    }
    expect(await stateOf('principal:alice')).toBe('open');
  });

  describe('and a longer feed that is being watched', () => {
    async function watchedFeed() {
      const { fill, stateOf } = await setUp();
      const store = await redis.store({ maxLogBytes: 1_000_000 });
      const log = store.logs.at('stream:news', 'k', Date.now);
      const writer = log.open({ ...terms, kind: 'feed' });
      await writer.flush();
      const stopWatching = log.watch(() => void log.read(Infinity).catch(() => {}));
      await log.read(0);
      writer.append(Buffer.alloc(200_000));
      await writer.flush();
      await store.logs.usage(0);
      async function survivesFilling() {
        await fill();
        return (await stateOf('stream:news')) === 'open';
      }
      return { store, log, stopWatching, survivesFilling };
    }

    test('spares the feed', async () => {
      expect(await (await watchedFeed()).survivesFilling()).toBe(true);
    });

    test('stops sparing it once the instance that wrote it has closed', async () => {
      const { store, survivesFilling } = await watchedFeed();
      await store.close();
      expect(await survivesFilling()).toBe(false);
    });

    test('goes on sparing it if another instance has written since', async () => {
      const { store, survivesFilling } = await watchedFeed();
      const { logs } = await redis.store({ maxLogBytes: 1_000_000 });
      const log = logs.at('stream:news', 'k', Date.now);
      log.watch(() => void log.read(Infinity).catch(() => {}));
      const writer = log.open({ ...terms, kind: 'feed' });
      writer.append('later');
      await writer.flush();
      await logs.usage(0);
      await store.close();
      expect(await survivesFilling()).toBe(true);
    });

    test('does not count it again at closing, if it has been deleted', async () => {
      const { store, log } = await watchedFeed();
      await log.delete();
      await until(async () => (await store.logs.usage(0), !(await totalsKey())));
      await store.close();
      expect(await totalsKey()).toBeUndefined();
    });

    test('stops sparing it once nobody reads it', async () => {
      const { stopWatching, survivesFilling } = await watchedFeed();
      stopWatching();
      const pinned = async () => Number(await redis.server.command('HGET', await totalsKey(), 'P'));
      expect(await pinned()).toBeGreaterThan(200_000);
      await until(async () => (await pinned()) === 0);
      expect(await survivesFilling()).toBe(false);
    });

    const totalsKey = async () =>
      (await redis.server.command('KEYS', `${redis.prefix}*logs:totals`))[0];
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

  test('counts an evicted open log again once it has refilled', async () => {
    const { logs } = await redis.store({ maxLogBytes: 100_000 });
    const writers = Array.from({ length: 20 }, (_, owner) =>
      logs.at(`${owner}`, 'k', Date.now).open({ ...terms, kind: 'events', maxBytes: 20_000 }),
    );
    for (const writer of [...writers, ...writers, ...writers]) {
      for (let event = 0; event < 18; event += 1) writer.append('x'.repeat(1000));
      await writer.flush();
      await logs.usage(0);
    }
    let events = 0;
    for (const key of await redis.server.command('KEYS', `${redis.prefix}*:content`)) {
      events += await redis.server.command('LLEN', key);
    }
    expect(events).toBeLessThan(120);
  });

  test('never shows a log as ended that has lost its last event', async () => {
    const open = async () => (await redis.store({ maxLogBytes: 100_000 })).logs;
    const [logs, other] = [await open(), await open()];
    const call = logs.at('alice', 'k', Date.now).open({ ...terms, kind: 'events' });
    call.append(Buffer.alloc(60_000));
    await call.flush();
    await logs.usage(0);
    const answer = other.at('bob', 'k', Date.now).open(terms);
    answer.append(Buffer.alloc(50_000));
    await answer.end();
    await other.usage(0);
    await call.end();
    expect((await other.at('alice', 'k', Date.now).read(0)).state).toBe('broken');
    expect(call.broken).toBe(true);
  });

  test('warns of events that are sent after the store and its client have closed', async () => {
    const client = await redis.client('ioredis');
    const store = await redis.store({ client });
    const writer = store.logs.at('alice', '', Date.now).open({ ...terms, kind: 'feed' });
    await store.close();
    await client.disconnect();
    const emitWarning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    writer.append('late');
    await expect(writer.flush()).rejects.toThrow('unavailable');
    expect(emitWarning.mock.calls[0][0]).toContain('lost, since the registry has closed');
    emitWarning.mockRestore();
  });

  test("keeps a feed's last event when no more can wait to be written", async () => {
    const { logs } = await redis.store({ maxLogBytes: 20_000 });
    const logOf = (owner) => logs.at(owner, '', Date.now);
    const writerOf = (owner) => logOf(owner).open({ ...terms, kind: 'feed' });
    for (let busy = 0; busy < 40; busy += 1) writerOf(`busy-${busy}`).append('x');
    const quiet = writerOf('principal:quiet');
    quiet.append('last');
    await quiet.end();
    const chunks = [Buffer.from('last')];
    expect(await logOf('principal:quiet').read(0)).toMatchObject({ state: 'ended', chunks });
  });

  test('never sends an event that found no room after later ones, or after a deletion', async () => {
    const { logs } = await redis.store({ maxLogBytes: 20_000 });
    const logOf = (owner) => logs.at(owner, '', Date.now);
    const writerOf = (owner) => logOf(owner).open({ ...terms, kind: 'feed' });
    const owners = ['principal:overtaken', 'principal:deleted'];
    const writers = owners.map(writerOf);
    const busy = writerOf('busy');
    busy.append('x'.repeat(25_000));
    for (const writer of writers) writer.append('old');
    await busy.flush();
    await logOf('busy').delete();

    const another = writerOf(owners[0]);
    another.append('new');
    await another.flush();
    await logOf(owners[1]).delete();
    for (const writer of writers) writer.append('newest');
    await Promise.all(writers.map((writer) => writer.end()));
    for (const owner of owners) {
      expect((await logOf(owner).read(0)).chunks.map(String)).not.toContain('old');
    }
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
