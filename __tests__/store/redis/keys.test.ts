import { describe, expect, jest, test } from '@jest/globals';
import { StoreUnavailableError } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { BATCH } from '../../../lib/store/redis/lua/script.js';
import { shardsFor } from '../../../lib/store/redis/shards.js';
import { describeRedis, LIBRARIES, startCluster, until, useRedis } from '../../support/redis.js';
import { AWKWARD_TEXT } from '../contract/awkward-text.js';
import { unreliable } from './unreliable.js';

const ttlMs = 3_600_000;
const chargeOf = (owner, key = 'agent') => ({
  owner,
  session: 's',
  key,
  cost: 1,
  limit: 9,
  windowMs: ttlMs,
  ceiling: { key: 'all', limit: 99 },
});

const operationsOf = ({ args }) =>
  Array.from(String(args[2]).matchAll(/\["(\w+)",\d+,\d+/g), ([, name]) => name);

async function useEverything(store, another, wasSent) {
  const records = store.records('test', { maxEntries: 3 });
  const log = (key) => store.logs.at('alice', key, Date.now);
  await store.subscribe('news', () => {}).ready;
  await store.publish('news', 'hello');
  store.upgrade.noteGuard({ id: 'guard', name: 'former', named: false });
  await store.counters.charge(chargeOf('alice', 'aguard\t'), 0);
  for (const length of [20_000, 200_000]) {
    await records.write('alice', 'large', { set: { text: 'x'.repeat(length) }, ttlMs }, 0);
    await records.read('alice', 'large', 0);
  }
  for (const session of ['dropped', 'cleared', 'kept']) {
    const charge = { ...chargeOf('alice', session), session };
    await store.counters.charge(charge, 0);
    await store.counters.refund(charge, (await store.counters.charge(charge, 0)).windows, 1);
    for (const key of ['a', 'b', 'c', 'd', 'e']) {
      await records.write('alice', key, { session, maxPerSession: 4, ttlMs }, 0);
      await records.write('alice', key, { add: { n: 1 }, ttlMs }, 0);
    }
    await records.delete('alice', 'e', 0);
    for (const kind of ['events', 'bytes', 'feed']) {
      const writer = log(kind + session).open({ kind, maxBytes: 1500, session, ttlMs });
      for (const size of [700, 700, 100]) writer.append('x'.repeat(size));
      await writer.flush();
      await log('feed' + session).read(0);
    }
    await Promise.all([records.list('alice', 9, 0), store.logs.usage(0), store.counters.usage(0)]);
    await store.dropSession('alice', 'dropped');
    await store.counters.dropSession('alice', 'dropped');
    if (session === 'cleared') await store.clear();
  }
  const burst = log('burst').open({ kind: 'feed', maxBytes: 1500, ttlMs });
  await burst.flush();
  await log('burst').read(0);
  for (const size of [1000, 1000]) burst.append('x'.repeat(size));
  await burst.flush();
  const followed = log('followed').open({ kind: 'bytes', maxBytes: 1500, ttlMs });
  await followed.flush();
  await (await another()).logs.at('alice', 'followed', Date.now).read(0);
  await until(() => (followed.append('x'), wasSent('reviewLog') && wasSent('announce')));
}

describeRedis('one server', () => {
  const redis = useRedis();
  const keys = () => redis.server.command('KEYS', `*${redis.prefix}*`);

  /** Each script that Redis runs for `work`, with the commands that it runs in turn. */
  async function scriptsDuring(prepare, work) {
    const client = await redis.client('ioredis');
    await prepare();
    const monitor = await client.monitor();
    const scripts = [];
    let done = false;
    monitor.on('monitor', (_time, words, source) => {
      const [name, , count, ...rest] = words;
      if (source === 'lua') scripts.at(-1).commands.push(words);
      else if (/^echo$/i.test(name)) done = true;
      else if (/^eval/i.test(name)) {
        scripts.push({ keys: rest.slice(0, count), args: rest.slice(count), commands: [] });
      }
    });
    await work(scripts);
    await client.echo('done');
    await until(() => done);
    monitor.disconnect();
    return scripts;
  }

  test('a claim and its save are three commands on the record, beside the clock', async () => {
    const records = (await redis.store()).records('test', { maxBytes: 1e6 });
    const change = { replace: true, set: { token: 't' }, ttlMs };
    const scripts = await scriptsDuring(
      () => records.usage(0),
      async () => {
        await records.write('alice', 'k', { ...change, when: 'absent', pinned: true }, 0);
        await records.write('alice', 'k', { ...change, when: { field: 'token', is: 't' } }, 0);
      },
    );
    const onPath = scripts.filter(({ args }) => !args[2].includes('"settle"'));
    expect(onPath.map(({ commands }) => commands.map(([name]) => name))).toEqual([
      ['TIME', 'SET'],
      ['TIME', 'GET', 'SET'],
    ]);
  });

  describe.each(LIBRARIES)('through %s', (library) => {
    test('operations of all kinds share one command, and survive a flushed script cache', async () => {
      const client = await redis.client(library);
      const store = await redis.store({ client });
      const records = store.records('test', { maxEntries: 9 });
      const runAll = () =>
        Promise.all([
          store.counters.charge(chargeOf('alice'), 0),
          records.write('alice', 'k', { set: { n: 1 }, session: 's', ttlMs }, 0),
          records.read('alice', 'k', 0),
          records.delete('bob', 'k', 0),
          store.logs.at('alice', 'k', Date.now).read(0),
          store.publish('news', 'hello'),
        ]);
      await redis.server.command('SCRIPT', 'FLUSH');
      await runAll();
      const [first] = await scriptsDuring(() => records.usage(0), runAll);
      expect(operationsOf(first)).toEqual([
        'charge',
        'write',
        'read',
        'delete',
        'readLog',
        'publish',
      ]);
    });

    test('a script touches only the keys that it declares, and gives each an expiry', async () => {
      const clientOptions = { keyPrefix: 'app:' };
      const store = await redis.store({ library, clientOptions, maxLogBytes: 8000 });
      const former = `app:${redis.prefix}v1:{0}:`;
      const id = '["alice","s","aformer"]';
      const scripts = await scriptsDuring(
        async () => {
          await redis.server.command('SET', `${former}counter:${id}`, 2, 'PX', ttlMs);
          await redis.server.command('ZADD', `${former}counters`, Date.now() + ttlMs, id);
        },
        (sent) =>
          useEverything(
            store,
            () => redis.store({ library, clientOptions }),
            (name) => sent.flatMap(operationsOf).includes(name),
          ),
      );
      const undeclared = scripts.flatMap(({ keys, commands }) =>
        commands
          .filter(([name]) => !['TIME', 'PUBLISH', 'SCAN'].includes(name))
          .flatMap(([name, ...rest]) =>
            /DEL|UNLINK/.test(name) && name !== 'HDEL' ? rest : rest[0],
          )
          .filter((key) => !keys.includes(key)),
      );
      expect(undeclared).toEqual([]);
      const used = new Set(scripts.flatMap(operationsOf));
      const defined = Array.from(BATCH.source.matchAll(/function ops\.(\w+)/g), ([, name]) => name);
      expect(used).toEqual(new Set(defined));
      const lives = await Promise.all(
        (await keys()).map((key) => redis.server.command('PTTL', key)),
      );
      expect(lives).not.toContain(-1);
    });

    test('an instance is sent only the channels that it has subscribed to', async () => {
      const store = await redis.store({ library });
      const channels = () => redis.server.command('PUBSUB', 'CHANNELS', `${redis.prefix}*session*`);
      const all = Array.from({ length: 3000 }, (_, n) => store.subscribe(`session ${n}`, () => {}));
      await Promise.all(all.map(({ ready }) => ready));
      expect(await channels()).toHaveLength(3000);
      for (const subscription of all) subscription.cancel();
      await new Promise(setImmediate);
      const heard = [];
      await store.subscribe('session 7', (message) => heard.push(message)).ready;
      await store.publish('session 7', 'hello');
      await until(() => heard.length > 0);
      expect(await channels()).toEqual([`${redis.prefix}v2:0:"session 7"`]);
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
      expect(await subscribers()).toBeGreaterThan(0);
      await store.close();
      await store.close();
      await store.subscribe('news', () => {}).ready;
      await until(async () => (await subscribers()) === 0);
      expect(await client.ping()).toBe('PONG');
    });
  });

  test('once everything has expired, no key is left', async () => {
    const store = await redis.store({ timeoutMs: 4000 });
    const records = store.records('test', { maxEntries: 9 });
    for (const owner of ['principal:alice', 'anonymous']) {
      await records.write(owner, 'k', { session: 's', ttlMs: 50 }, 0);
      await store.counters.charge({ ...chargeOf(owner), windowMs: 50 }, 0);
      const terms = { kind: 'feed', maxBytes: 99, session: 's', ttlMs: 50 };
      await store.logs.at(owner, 'k', Date.now).open(terms).flush();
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
      await records.usage(0);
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

  test('two instances keep one limit by themselves, and evict nothing that is pinned', async () => {
    const stores = await Promise.all(LIBRARIES.map((library) => redis.store({ library })));
    const shares = stores.map((store) => store.records('test', { maxEntries: 100 }));
    await shares[0].write('principal:light', 'k', { ttlMs }, 0);
    await shares[0].write('principal:heavy', 'held', { ttlMs }, 0);
    await shares[0].usage(0);
    await shares[1].write('principal:heavy', 'held', { pinned: true, ttlMs }, 0);
    const flood = (_, n) => shares[n % 2].write('principal:heavy', `k${n}`, { ttlMs }, 0);
    await Promise.all(Array.from({ length: 3000 }, flood));
    const stored = async () => (await keys()).filter((key) => key.includes(':record:')).length;
    await until(async () => (await stored()) <= 100);
    expect(await stored()).toBeGreaterThanOrEqual(99);
    expect(await shares[0].read('principal:light', 'k', 0)).toEqual({});
    expect(await shares[0].read('principal:heavy', 'held', 0)).toEqual({});
  });

  test('past maxCounters a new counter is refused, and those held stay exact', async () => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const { counters } = await redis.store({ maxCounters: 3 });
    const charge = async (key) => counters.charge(chargeOf('alice', key), 0);
    const [, , third] = await Promise.allSettled(['a', 'b', 'c'].map(charge));
    expect(third.reason).toBeInstanceOf(StoreUnavailableError);
    expect(await charge('a')).toMatchObject({ count: 2, ceilingCount: 4 });
    const full = expect.stringMatching(/store is full.*maxCounters/);
    expect(warning.mock.calls).toEqual([[full, expect.anything()]]);
    warning.mockRestore();
  });

  test('with no room for new agents, a ceiling that is held still stops them', async () => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const { counters } = await redis.store({ maxCounters: 2 });
    const charge = (key) =>
      counters.charge({ ...chargeOf('alice', key), ceiling: { key: 'all', limit: 3 } }, 0);
    await charge('a');
    for (const key of ['b', 'c']) await expect(charge(key)).rejects.toThrow(StoreUnavailableError);
    expect(await charge('d')).toMatchObject({ overCeiling: true, ceilingCount: 3 });
    warning.mockRestore();
  });

  test('a quota goes on counting when others have filled the room for counters', async () => {
    const { counters } = await redis.store({ maxCounters: 2 });
    await counters.charge(chargeOf('crowd'), 0);
    const charge = { ...chargeOf('principal:alice'), cost: 9, quota: true };
    for (let n = 0; n < 11; n++) await counters.charge(charge, 0);
    expect(await counters.charge(charge, 0)).toMatchObject({ overCeiling: true, ceilingCount: 99 });
  });

  test('dropping an owner, and clearing, find what a killed instance never reported', async () => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const prefix = `${redis.prefix}[*?\\%`;
    const client = await redis.client('ioredis');
    const network = unreliable(client);
    const [killed, other] = [await redis.store({ client, prefix }), await redis.store({ prefix })];
    const owners = [...AWKWARD_TEXT, '*', '[a]', 'a', '?'];
    // The key puts what looks like the start of another owner's name into this one's.
    const write = (owner) =>
      killed.records('test', { maxEntries: 99 }).write(owner, 'x:["a",', { ttlMs }, 0);
    await Promise.all([...new Set(owners), 'last'].map(write));
    network.state = 'cut';

    const held = async () => (await keys()).filter((key) => key.includes(':record:')).length;
    let left = await held();
    for (const owner of new Set(owners)) {
      await other.dropSession(owner, undefined);
      expect(await held()).toBe(--left);
    }
    await other.clear();
    expect(await keys()).toEqual([]);
    warning.mockRestore();
  });

  test('a claim that the client sends twice, as after reconnecting, still wins', async () => {
    const client = await redis.client('ioredis');
    const records = (await redis.store({ client })).records('test', { maxEntries: 9 });
    await records.usage(0);
    const send = client.evalshaBuffer.bind(client);
    client.evalshaBuffer = (...args) => send(...args).then(() => send(...args));
    const { outcome } = await records.write('alice', 'k', { when: 'absent', ttlMs }, 0);
    expect(outcome).toBe('written');
  });

  test('nothing else that the client sends twice happens twice', async () => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const client = await redis.client('ioredis');
    const [store, other] = [await redis.store({ client }), await redis.store()];
    const [records, others] = [store, other].map((each) => each.records('test', { maxEntries: 9 }));
    const heard = [];
    await other.subscribe('news', (message) => heard.push(message)).ready;
    await records.write('alice', 'save', { set: { token: 'old' }, ttlMs }, 0);
    await store.counters.charge(chargeOf('alice'), 0);
    const send = client.evalshaBuffer.bind(client);
    client.evalshaBuffer = (...args) => send(...args).then(() => send(...args));

    const save = {
      when: { field: 'token', is: 'old' },
      replace: true,
      set: { token: 'new' },
      ttlMs,
    };
    const [saved, ...rest] = await Promise.allSettled([
      records.write('alice', 'save', save, 0),
      records.write('alice', 'sum', { add: { n: 1 }, ttlMs }, 0),
      store.counters.charge(chargeOf('alice'), 0),
      store.publish('news', 'once'),
    ]);
    expect(saved.value.outcome).toBe('written');
    for (const { reason } of rest) expect(reason).toBeInstanceOf(StoreUnavailableError);
    expect(await others.read('alice', 'sum', 0)).toEqual({ n: 1 });
    expect((await other.counters.charge(chargeOf('alice'), 0)).count).toBe(3);
    await other.publish('news', 'last');
    await until(() => heard.includes('last'));
    expect(heard).toEqual(['once', 'last']);
    warning.mockRestore();
  });

  test('a record is not counted once it is deleted, though its deleter reports first', async () => {
    const open = async () => (await redis.store()).records('test', { maxEntries: 2 });
    const [writer, deleter] = [await open(), await open()];
    await deleter.write('alice', 'oldest', { ttlMs }, 0);
    await deleter.usage(0);
    await writer.write('alice', 'deleted', { ttlMs }, 0);
    await deleter.delete('alice', 'deleted', 0);
    await deleter.usage(0);
    await writer.write('alice', 'newest', { ttlMs }, 0);
    expect((await writer.usage(0)).entries).toBe(2);
    expect(await writer.read('alice', 'oldest', 0)).toEqual({});
  });

  test('an operation does not wait for a command that gets no answer', async () => {
    const client = await redis.client('ioredis');
    const network = unreliable(client);
    const store = await redis.store({ client, timeoutMs: 1000 });
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const records = store.records('test', { maxEntries: 9 });
    network.state = 'hanging';
    const unanswered = records.read('alice', 'k', 0);
    await new Promise(setImmediate);
    network.state = 'up';
    expect(await records.read('alice', 'k', 0)).toBeUndefined();
    await expect(unanswered).rejects.toThrow(StoreUnavailableError);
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
      for (const key of keys) expect(key).toMatch(new RegExp(`^${redis.prefix}v2:\\{\\d+\\}:`));
    }
  });

  test.each([2, 5, 7, 24, 60])('shards spread evenly over %i nodes', async (count) => {
    const [node] = redis.server.nodes;
    const shards = shardsFor('app:', true);
    const sample = shards[count];
    expect(await node.command('CLUSTER', 'KEYSLOT', sample.root)).toBe(sample.slot);
    const held = Array(count).fill(0);
    for (const { slot } of shards) held[Math.floor((slot * count) / 16_384)] += 1;
    for (const each of held) expect(Math.abs(each - shards.length / count)).toBeLessThan(2);
  });

  // A release that moved an owner would lose what the one before had stored.
  test.each([
    ['principal:alice', 231],
    ['anonymous', 143],
    ['principal:鍵', 66],
  ])('format version 2 keeps %s under the tag %i', async (owner, tag) => {
    await (await redis.store()).records('test', { maxEntries: 9 }).write(owner, 'k', { ttlMs }, 0);
    const key = `${redis.prefix}v2:{${tag}}:test:record:["${owner}","k"]`;
    expect((await keysByNode()).flat()).toContain(key);
  });

  test.each(LIBRARIES)('%s clears every node', async (library) => {
    const { counters } = await redis.store();
    await Promise.all(Array.from({ length: 40 }, (_, n) => counters.charge(chargeOf(`o${n}`), 0)));
    const clientOptions = library === 'ioredis' ? { lazyConnect: true } : {};
    await (await redis.store({ library, clientOptions })).clear();
    expect((await keysByNode()).flat()).toEqual([]);
  });

  test('one limit holds over all nodes, and invented owners spare a principal', async () => {
    const records = (await redis.store()).records('test', { maxEntries: 4 });
    await records.write('principal:alice', 'k', { ttlMs }, 0);
    for (let n = 0; n < 500; n++) await records.write(`hash-${n}`, 'k', { ttlMs }, 0);
    expect((await records.usage(0)).entries).toBe(4);
    expect((await keysByNode()).flat().filter((key) => key.includes(':record:'))).toHaveLength(4);
    expect(await records.read('principal:alice', 'k', 0)).toEqual({});
  });

  test.each(LIBRARIES)('%s never takes a record in a moving slot for absent', async (library) => {
    const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const records = (await redis.store({ library })).records('test', { maxEntries: 9 });
    await records.write('alice', 'k', { set: { n: 1 }, session: 's', ttlMs }, 0);

    const { nodes } = redis.server;
    const held = (await keysByNode()).map((keys) => keys.filter((key) => key.includes('alice')));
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
