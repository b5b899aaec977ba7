import { describe, expect, jest, test } from '@jest/globals';
import { StoreUnavailableError } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { describeRedis, LIBRARIES, startCluster, until, useRedis } from '../../support/redis.js';
import { AWKWARD_TEXT } from '../contract/awkward-text.js';

const ttlMs = 3_600_000;
const chargeOf = (owner, key = 'agent') => ({
  owner,
  session: 's',
  key,
  limit: 9,
  windowMs: ttlMs,
  ceiling: { key: 'all', limit: 99 },
});

describeRedis('one server', () => {
  const redis = useRedis();
  const keys = () => redis.server.command('KEYS', `*${redis.prefix}*`);

  describe.each(LIBRARIES)('through %s', (library) => {
    test('each operation is one command, and survives a flushed script cache', async () => {
      const client = await redis.client(library);
      const store = await redis.store({ client });
      const records = store.records('test', { maxEntries: 9 });
      const operations = [
        () => store.counters.charge(chargeOf('alice'), 0),
        () => records.write('alice', 'k', { set: { n: 1 }, session: 's', ttlMs }, 0),
        () => records.read('alice', 'k', 0),
        () => records.delete('alice', 'k', 0),
        () => store.dropSession('alice', 's'),
        () => store.counters.dropSession('alice', 's'),
        () => store.publish('news', 'hello'),
      ];
      await redis.server.command('SCRIPT', 'FLUSH');
      for (const operation of operations) await operation();

      const monitor = await (await redis.client('ioredis')).monitor();
      const sent = [];
      monitor.on('monitor', (_time, [name], source) => source !== 'lua' && sent.push(name));
      for (const operation of operations) await operation();
      await client.ping();
      await until(() => /ping/i.test(sent.at(-1)));
      monitor.disconnect();
      expect(sent).toHaveLength(operations.length + 1);
    });

    test.each([
      ['prefix', { prefix: 'another:' }],
      ['keyPrefix', { clientOptions: { keyPrefix: 'another:' } }],
      ['database', { clientOptions: library === 'ioredis' ? { db: 1 } : { database: 1 } }],
    ])('an app with another %s shares no state and no messages', async (_, options) => {
      const ours = await redis.store({ library });
      const theirs = await redis.store({ library, ...options });
      const heard = [];
      await ours.subscribe('news', (message) => heard.push(message)).ready;
      await theirs.publish('news', 'theirs');
      await ours.publish('news', 'ours');
      await until(() => heard.length > 0);
      expect(heard).toEqual(['ours']);

      await ours.counters.charge(chargeOf('alice'), 0);
      await theirs.clear();
      expect((await ours.counters.charge(chargeOf('alice'), 0)).count).toBe(2);
    });

    test("close ends the store's own connection, and leaves the client open", async () => {
      const client = await redis.client(library);
      const store = await redis.store({ client });
      const subscribers = async () => (await redis.server.command('PUBSUB', 'CHANNELS')).length;
      await store.subscribe('news', () => {}).ready;
      expect(await subscribers()).toBe(1);
      await store.close();
      await store.close();
      await store.subscribe('news', () => {}).ready;
      await until(async () => (await subscribers()) === 0);
      expect(await client.ping()).toBe('PONG');
    });
  });

  test('once everything has expired, no key is left', async () => {
    const store = await redis.store();
    const records = store.records('test', { maxEntries: 9 });
    for (const owner of ['principal:alice', 'anonymous']) {
      await records.write(owner, 'k', { session: 's', ttlMs: 50 }, 0);
      await store.counters.charge({ ...chargeOf(owner), windowMs: 50 }, 0);
    }
    await until(async () => (await keys()).length === 0);
    expect(await records.usage(0)).toEqual({ entries: 0, bytes: 0 });
  });

  test('a share goes on working, and bounded, after Redis has evicted any one key', async () => {
    const store = await redis.store();
    const records = store.records('test', { maxEntries: 4 });
    const change = { session: 's', maxPerSession: 3, ttlMs };
    const fill = async (from) => {
      for (let n = from; n < from + 8; n++) await records.write(`o${n % 2}`, `k${n}`, change, 0);
    };
    await fill(0);
    for (const lost of await keys()) {
      await redis.server.command('FLUSHALL');
      await fill(0);
      await redis.server.command('DEL', lost);
      await fill(8);
      expect(await records.read('o1', 'k15', 0)).toEqual({});
      expect((await keys()).filter((key) => key.includes(':record:')).length).toBeLessThan(9);
    }
  });

  test('past maxCounters a new counter is refused, and those held stay exact', async () => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const { counters } = await redis.store({ maxCounters: 3 });
    const charge = async (key) => counters.charge(chargeOf('alice', key), 0);
    const [, , third] = await Promise.allSettled(['a', 'b', 'c'].map(charge));
    expect(third.reason).toBeInstanceOf(StoreUnavailableError);
    expect(await charge('a')).toMatchObject({ count: 2, ceilingCount: 3 });
    expect(warning.mock.calls).toEqual([[expect.stringMatching(/maxCounters/), expect.anything()]]);
    warning.mockRestore();
  });

  test('a mistake in the options names the option and the fix', async () => {
    const client = await redis.client();
    expect(() => redisStore({ client: Promise.resolve(client) })).toThrow(
      /"client".*not a promise/,
    );
    expect(() => redisStore({ client, prefix: '{}' })).toThrow(/"prefix".*no braces/);
    expect(() => redisStore({ client, timeout: 1 })).toThrow(/The options are .*timeoutMs/);
  });
});

describeRedis('a Cluster', () => {
  const redis = useRedis(startCluster);
  const keysByNode = () =>
    Promise.all(redis.server.nodes.map((node) => node.command('KEYS', `${redis.prefix}*`)));

  test("keys spread over the nodes, under the version and a tag that is not the caller's", async () => {
    const store = await redis.store();
    const records = store.records('test', { maxEntries: 99 });
    for (const text of AWKWARD_TEXT) {
      await records.write(text, text, { session: text, ttlMs }, 0);
      await store.counters.charge(chargeOf(text), 0);
    }
    for (const keys of await keysByNode()) {
      expect(keys.length).toBeGreaterThan(0);
      for (const key of keys) expect(key).toMatch(new RegExp(`^${redis.prefix}v1:\\{\\d+\\}:`));
    }
  });

  // A release that moved an owner would lose what the one before had stored.
  test.each([
    ['principal:alice', 5],
    ['anonymous', 7],
    ['principal:鍵', 6],
  ])('format version 1 keeps %s in shard %i', async (owner, shard) => {
    await (await redis.store()).records('test', { maxEntries: 9 }).write(owner, 'k', { ttlMs }, 0);
    const key = `${redis.prefix}v1:{${shard}}:test:record:["${owner}","k"]`;
    expect((await keysByNode()).flat()).toContain(key);
  });

  test('invented owners fill sixteen shares at most, and spare a principal', async () => {
    const records = (await redis.store()).records('test', { maxEntries: 4 });
    await records.write('principal:alice', 'k', { ttlMs }, 0);
    for (let n = 0; n < 500; n++) await records.write(`hash-${n}`, 'k', { ttlMs }, 0);
    expect((await records.usage(0)).entries).toBe(16 * 4);
    expect(await records.read('principal:alice', 'k', 0)).toEqual({});
  });

  test.each(LIBRARIES)('%s never takes a record in a moving slot for absent', async (library) => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const records = (await redis.store({ library })).records('test', { maxEntries: 9 });
    await records.write('alice', 'k', { set: { n: 1 }, ttlMs }, 0);

    const { nodes } = redis.server;
    const held = await keysByNode();
    const at = held.findIndex((keys) => keys.length > 0);
    const [from, to] = [nodes[at], nodes[(at + 1) % 3]];
    const slot = await from.command('CLUSTER', 'KEYSLOT', held[at][0]);
    const [fromId, toId] = await Promise.all([from, to].map((n) => n.command('CLUSTER', 'MYID')));
    const move = (keys) =>
      from.command('MIGRATE', '127.0.0.1', to.port, '', 0, 5000, 'KEYS', ...keys);
    await to.command('CLUSTER', 'SETSLOT', slot, 'IMPORTING', fromId);
    await from.command('CLUSTER', 'SETSLOT', slot, 'MIGRATING', toId);
    await move(held[at].filter((key) => !key.includes(':record:')));
    await expect(records.read('alice', 'k', 0)).rejects.toThrow(StoreUnavailableError);

    await move(await from.command('CLUSTER', 'GETKEYSINSLOT', slot, 10_000));
    for (const node of [to, ...nodes]) await node.command('CLUSTER', 'SETSLOT', slot, 'NODE', toId);
    expect(await until(() => records.read('alice', 'k', 0))).toEqual({ n: 1 });
    warning.mockRestore();
  });
});
