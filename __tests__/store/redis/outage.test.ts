import { afterEach, beforeEach, describe, expect, jest, test } from '@jest/globals';
import { StoreUnavailableError } from 'sessionward';
import { describeRedis, LIBRARIES, startCluster, until, useRedis } from '../../support/redis.js';

jest.setTimeout(60_000);

const ttlMs = 3_600_000;
const timeoutMs = 300;

let warnings;
beforeEach(() => {
  warnings = [];
  jest.spyOn(process, 'emitWarning').mockImplementation((_, { code }) => warnings.push(code));
});
afterEach(() => jest.restoreAllMocks());

/** Whether the promise is rejected with no wait for a timer or a socket. */
const failsAtOnce = (promise) =>
  Promise.race([
    promise.then(
      () => false,
      (error) => error instanceof StoreUnavailableError,
    ),
    new Promise((resolve) => setImmediate(resolve, false)),
  ]);

async function open(redis, options) {
  const store = await redis.store({ timeoutMs, ...options });
  const records = store.records('test', { maxEntries: 999 });
  const write = (key, owner = 'alice') => records.write(owner, key, { set: { n: 1 }, ttlMs }, 0);
  const keys = async () => (await records.list(undefined, 999, 0)).map(({ key }) => key).sort();
  // Loads the script: a command that Redis could not run would prove nothing by not landing.
  await until(() => write('before'));
  // A report to the accounts could otherwise fall between a server's last save and its end.
  await until(keys);
  return { store, write, keys };
}

async function expectToHearAgain(store, heard) {
  heard.length = 0;
  await until(() => store.publish('news', 'again').then(() => heard.length > 0));
  expect(heard[0]).toBe('again');
}

describeRedis('one server', () => {
  const redis = useRedis();

  describe.each(LIBRARIES)('through %s', (library) => {
    test('when it hangs: one wait, then quick failures, nothing late, and recovery', async () => {
      const { store, write, keys } = await open(redis, { library });
      await redis.server.command('CONFIG', 'RESETSTAT');
      redis.server.freeze();
      await expect(write('given up')).rejects.toThrow(/no answer in 300 ms \(timeoutMs\)/);
      for (let n = 0; n < 200; n++) expect(await failsAtOnce(write(`k${n}`))).toBe(true);
      expect(await failsAtOnce(store.publish('news', 'lost'))).toBe(true);
      await expect(store.counters.charge({ owner: 'alice', key: 'k' }, 0)).rejects.toThrow(
        StoreUnavailableError,
      );
      const wellPastTheDeadline = Date.now() + timeoutMs;
      await until(() => Date.now() > wellPastTheDeadline);

      redis.server.thaw();
      await until(() => write('after'));
      expect(await keys()).toEqual(['after', 'before']);
      const stats = await redis.server.command('INFO', 'commandstats');
      expect(Number(/evalsha:calls=(\d+)/.exec(stats)[1])).toBeLessThan(30);
      expect(warnings).toEqual(['store_unavailable']);
    });

    test('after a restart: its data, its subscriptions, and nothing that had failed', async () => {
      const { store, write, keys } = await open(redis, { library });
      const heard = [];
      await store.subscribe('news', (message) => heard.push(message)).ready;
      await redis.server.stop();
      for (const key of ['a', 'b']) await expect(write(key)).rejects.toThrow(StoreUnavailableError);
      await redis.server.start();
      await until(() => write('after'));
      expect(await keys()).toEqual(['after', 'before']);
      await expectToHearAgain(store, heard);
    });

    test.each([
      ['hangs', 'freeze', 'thaw', {}],
      ['stops', 'stop', 'start', { disableOfflineQueue: true, enableOfflineQueue: false }],
    ])(
      'when it %s, the loss and the return are each reported once',
      async (_, lose, regain, clientOptions) => {
        const { store, write } = await open(redis, { library, clientOptions });
        const states = [];
        store.watchOutages((state) => states.push(state));
        await redis.server[lose]();
        await Promise.allSettled(['a', 'b', 'c'].map((key) => write(key)));
        await until(() => states.length > 0);
        expect(states).toEqual(['lost']);
        await redis.server[regain]();
        await until(() => states.length > 1);
        expect(states).toEqual(['lost', 'regained']);
      },
    );

    test('a subscription made during an outage starts once it is over', async () => {
      const { store } = await open(redis, { library });
      await redis.server.stop();
      const heard = [];
      await store.subscribe('news', (message) => heard.push(message)).ready;
      await redis.server.start();
      await expectToHearAgain(store, heard);
    });

    test('a subscription comes back though the client is set never to reconnect', async () => {
      const clientOptions =
        library === 'ioredis' ? { retryStrategy: null } : { socket: { reconnectStrategy: false } };
      const store = await redis.store({ library, clientOptions, timeoutMs: 2000 });
      const heard = [];
      await store.subscribe('news', (message) => heard.push(message)).ready;
      expect(await redis.server.command('CLIENT', 'KILL', 'TYPE', 'pubsub')).toBe(1);
      const subscribed = async () => (await redis.server.command('PUBSUB', 'CHANNELS')).length > 0;
      await until(subscribed);
      await expectToHearAgain(store, heard);
    });

    test('a user that may not subscribe is warned, and hears once it has the ACL in the manual', async () => {
      const permit = (...rules) => redis.server.command('ACL', 'SETUSER', library, ...rules);
      await permit('on', '>password', `~${redis.prefix}*`, '+@all', '-@dangerous');
      const clientOptions = { username: library, password: 'password', enableReadyCheck: false };
      const { store } = await open(redis, { library, clientOptions, timeoutMs: 10_000 });
      const heard = [];
      await store.subscribe('news', (message) => heard.push(message)).ready;
      expect(warnings).toEqual(['subscribe_failed']);
      await permit(`&${redis.prefix}*`);
      await expectToHearAgain(store, heard);
    });

    test("a refusal names its cause, holds no caller's data, and leaves reads working", async () => {
      const { store, write, keys } = await open(redis, { library, timeoutMs: 10_000 });
      const states = [];
      store.watchOutages((state) => states.push(state));
      await keys();
      await redis.server.command('CONFIG', 'SET', 'maxmemory', 1);
      const error = await write('secret').catch((refusal) => refusal);
      const held = await keys().catch(String);
      await redis.server.command('CONFIG', 'SET', 'maxmemory', 0);
      expect(error.message).toMatch(/OOM/);
      expect(error.cause).toBeUndefined();
      expect(held).toEqual(['before']);
      expect(states).toEqual([]);
    });
  });

  test.each([-1, 1])("a clock that is %i hour from Redis's changes nothing", async (hours) => {
    const clock = jest.spyOn(Date, 'now').mockReturnValue(Date.now() + hours * 3_600_000);
    const opening = [redis.store(), redis.store({ timeoutMs })];
    const [patient, hasty] = (await Promise.all(opening)).map((store) =>
      store.records('test', { maxEntries: 9 }),
    );
    clock.mockRestore();
    expect((await patient.write('alice', 'k', { ttlMs }, 0)).outcome).toBe('written');
    await until(() => hasty.read('alice', 'k', 0));

    redis.server.freeze();
    await expect(hasty.write('alice', 'late', { ttlMs }, 0)).rejects.toThrow(StoreUnavailableError);
    const wellPastTheDeadline = Date.now() + timeoutMs;
    await until(() => Date.now() > wellPastTheDeadline);
    redis.server.thaw();
    await until(() => hasty.read('alice', 'k', 0));
    expect(await patient.read('alice', 'late', 0)).toBeUndefined();
  });
});

describeRedis('a Cluster', () => {
  const redis = useRedis(startCluster);
  const owners = Array.from({ length: 40 }, (_, n) => `owner-${n}`);
  const writeAll = (write) => Promise.all(owners.map((owner) => write('k', owner)));

  describe.each(LIBRARIES)('through %s', (library) => {
    test('when it hangs, a request waits for one shard and not for each', async () => {
      const { write } = await open(redis, { library });
      for (const node of redis.server.nodes) node.freeze();
      await expect(write('k')).rejects.toThrow(StoreUnavailableError);
      const quick = await Promise.all(owners.map((owner) => failsAtOnce(write('k', owner))));
      for (const node of redis.server.nodes) node.thaw();
      expect(quick).not.toContain(false);
      await until(() => writeAll(write));
    });

    test("when one node hangs, the others' owners are served", async () => {
      const { write } = await open(redis, { library });
      await until(() => writeAll(write));
      const [hung] = redis.server.nodes;
      const stranded = (await hung.command('KEYS', `${redis.prefix}*:record:*owner-*`)).length;
      hung.freeze();
      await until(async () => {
        const results = await Promise.allSettled(owners.map((owner) => write('k', owner)));
        return results.filter(({ status }) => status === 'rejected').length === stranded;
      }).finally(hung.thaw);
      expect(stranded).toBeLessThan(owners.length);
      await until(() => writeAll(write));
    });

    test('service and subscriptions come back after every node restarts', async () => {
      const { store, write, keys } = await open(redis, { library });
      const heard = [];
      await store.subscribe('news', (message) => heard.push(message)).ready;
      await Promise.all(redis.server.nodes.map((node) => node.stop()));
      await expect(write('during')).rejects.toThrow(StoreUnavailableError);
      await Promise.all(redis.server.nodes.map((node) => node.start()));
      expect(await until(keys)).toEqual(['before']);
      await expectToHearAgain(store, heard);
    });
  });
});
