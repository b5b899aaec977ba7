import { setTimeout as sleep } from 'node:timers/promises';
import { afterEach, beforeEach, describe, expect, jest, test } from '@jest/globals';
import { describeRedis, startCluster, until, useRedis } from '../../support/redis.js';

jest.setTimeout(60_000);

const changeOf = (bytes) => ({ replace: true, set: { text: 'x'.repeat(bytes) }, ttlMs: 3_600_000 });
const stall = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

let warnings;
beforeEach(() => {
  warnings = [];
  jest.spyOn(process, 'emitWarning').mockImplementation((message) => warnings.push(message));
});
afterEach(() => jest.restoreAllMocks());

async function open(redis, options) {
  const store = await redis.store({ timeoutMs: 1000, ...options });
  const records = store.records('test', { maxEntries: 99_999 });
  const write = (owner, bytes = 400) => records.write(`owner-${owner}`, 'k', changeOf(bytes), 0);
  const burst = (length, bytes) => Array.from({ length }, (_, owner) => write(owner, bytes));
  await until(() => records.usage(0));
  warnings.length = 0;
  return { store, write, burst };
}

/** Puts `send` between an ioredis client and its scripts. */
function intercept(client, send) {
  const real = client.evalshaBuffer.bind(client);
  client.evalshaBuffer = (sha, keyCount, args) => send(() => real(sha, keyCount, args), args);
}

async function mostWritesUnderWay(redis, bytes) {
  const client = await redis.client('ioredis');
  const { burst } = await open(redis, { client, timeoutMs: 10_000 });
  let [underWay, most] = [0, 0];
  intercept(client, (send, args) => {
    const writes = args.filter((arg) => /:record:\[/.test(arg)).length;
    most = Math.max(most, (underWay += writes));
    return send().finally(() => (underWay -= writes));
  });
  await Promise.all(burst(5000, bytes));
  return most;
}

describeRedis('one server', () => {
  const redis = useRedis();

  test('is sent 512 operations at a time, or 1 MiB', async () => {
    expect(await mostWritesUnderWay(redis)).toBe(512);
    expect(await mostWritesUnderWay(redis, 4096)).toBeLessThanOrEqual(256);
  });

  test.each([700, 3100])(
    'is not blamed for a stall of %i ms before node-redis has written the command',
    async (ms) => {
      const { write } = await open(redis, { library: 'node-redis', timeoutMs: 600 });
      const writing = write('alice');
      setImmediate(stall, ms);
      expect((await writing).outcome).toBe('written');
    },
  );

  test('is sent a script that it lacks, however late the instance learns of that', async () => {
    const client = await redis.client('ioredis');
    const { write } = await open(redis, { client });
    await redis.server.command('SCRIPT', 'FLUSH');
    intercept(client, (send) => send().finally(() => stall(2100)));
    expect((await write('alice')).outcome).toBe('written');
  });

  test('is not blamed for a stall while its answer waits to be read', async () => {
    const { write } = await open(redis, { library: 'ioredis' });
    const writing = write('alice');
    await new Promise(setImmediate);
    stall(1100);
    expect((await writing).outcome).toBe('written');
  });

  test.each([
    [1280, 500, 200],
    [600, 7500, 100],
  ])('is not blamed for %i writes of %i bytes on a busy instance', async (count, bytes, turnMs) => {
    const { burst } = await open(redis, { library: 'node-redis', timeoutMs: 600 });
    const busy = setInterval(stall, 0, turnMs);
    await Promise.allSettled(burst(count, bytes));
    clearInterval(busy);
    expect(warnings).toEqual([]);
  });

  test('serves all of a burst that takes the instance itself seconds to work off', async () => {
    const { burst } = await open(redis, { library: 'node-redis' });
    await Promise.allSettled(burst(5500).map((writing) => writing.then(() => stall(1))));
    expect(warnings).toEqual([]);
  });

  test('has a backlog cut short when it is too slow for it', async () => {
    const client = await redis.client('ioredis');
    const { burst, write } = await open(redis, { client, timeoutMs: 2000 });
    // Each round of 512 has nearly all of its time limit to spare, and 47 take longer than four limits.
    let roundMs = 300;
    intercept(client, async (send) => (await Promise.all([send(), sleep(roundMs)]))[0]);
    const results = await Promise.allSettled(burst(24_000));
    roundMs = 0;
    expect(results[0].status).toBe('fulfilled');
    expect(results.at(-1).reason.message).toMatch(/too many operations are waiting/);
    expect((await write('alice')).outcome).toBe('written');
  });

  describe('keeps deleted what was being written', () => {
    const terms = { maxBytes: 1e6, ttlMs: 3_600_000, session: 's' };
    const deletions = {
      dropSession: (store) => store.dropSession('alice', 's'),
      clear: (store) => store.clear(),
      delete: (store) => store.logs.at('alice', 'k', Date.now).delete(),
    };

    /** Makes Redis turn the next secret away as late, and holds that answer back for a while. */
    async function withLateWrite() {
      const client = await redis.client('ioredis');
      const { store } = await open(redis, { client, timeoutMs: 10_000 });
      const late = {};
      const sent = new Promise((resolve) => (late.resolve = resolve));
      intercept(client, (send, args) => {
        if (late.answer || !args.some((arg) => String(arg).includes('secret'))) return send();
        late.resolve();
        // The deadline is the first argument after the keys.
        args[args.findIndex((arg) => /^\d+$/.test(arg))] = '0';
        return (late.answer = send().finally(() => sleep(500)));
      });
      return { store, sent, resent: () => late.answer.then(() => new Promise(setImmediate)) };
    }

    test.each([
      ['dropSession', 1],
      ['dropSession', 50_000],
      ['clear', 1],
    ])('to a record, by %s, with %i words', async (how, words) => {
      const { store, sent } = await withLateWrite();
      const records = store.records('test', {});
      const change = { ...changeOf(0), set: { text: 'secret'.repeat(words) }, session: 's' };
      const writing = records.write('alice', 'k', change, 0);
      await sent;
      await Promise.all([writing, deletions[how](store)]);
      expect(await records.read('alice', 'k', 0)).toBeUndefined();
    });

    test.each([
      ['dropSession', 's'],
      ['drop', () => true],
    ])('to a counter, by %s', async (how, which) => {
      const { store, sent } = await withLateWrite();
      const counter = { owner: 'alice', session: 's', key: 'secret' };
      const charging = store.counters.charge({ ...counter, cost: 1, limit: 9, windowMs: 1e6 }, 0);
      await sent;
      await Promise.all([charging, store.counters[how]('alice', which)]);
      expect((await store.counters.usage(0)).entries).toBe(0);
    });

    test.each([
      ['dropSession', 'bytes'],
      ['delete', 'bytes'],
      ['delete', 'feed'],
    ])('to a log, by %s, of the kind %s', async (how, kind) => {
      const { store, sent, resent } = await withLateWrite();
      const log = store.logs.at('alice', 'k', Date.now);
      const writer = log.open({ ...terms, kind });
      writer.append('secret');
      const ending = writer.end();
      await sent;
      await Promise.all([ending, deletions[how](store), resent()]);
      expect(await log.read(0)).toBeUndefined();
    });
  });

  test('runs a charge once, though the client repeats it too late for an answer', async () => {
    const client = await redis.client('ioredis');
    const { store } = await open(redis, { client });
    const charge = { owner: 'alice', key: 'k', cost: 1, limit: 9, windowMs: 3_600_000 };
    await store.counters.charge(charge, 0);
    let repeats = 1;
    intercept(client, async (send) => {
      const answer = await send();
      return repeats-- > 0 ? (stall(1100), send()) : answer;
    });
    await store.counters.charge(charge, 0).catch(() => {});
    const { count } = await until(() => store.counters.charge({ ...charge, cost: 0 }, 0));
    expect(count).toBe(2);
  });
});

describeRedis('a Cluster', () => {
  const redis = useRedis(startCluster);

  test('is sent 512 operations at a time for each node', async () => {
    expect(await mostWritesUnderWay(redis)).toBeLessThanOrEqual(3 * 512);
  });

  test("serves the other nodes' owners while a backlog waits for one", async () => {
    const { burst } = await open(redis, { timeoutMs: 50_000 });
    await Promise.all(burst(3000));
    const [hung] = redis.server.nodes;
    const stranded = (await hung.command('KEYS', `${redis.prefix}*:record:*`)).length;
    hung.freeze();
    let served = 0;
    const writes = burst(3000).map((writing) => writing.then(() => (served += 1)));
    await until(() => served === 3000 - stranded).finally(hung.thaw);
    await Promise.all(writes);
    expect(stranded).toBeGreaterThan(512);
  });
});
