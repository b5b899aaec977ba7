import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { pipeline, Transform } from 'node:stream';
import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { StoreUnavailableError } from 'sessionward';
import { describeRedis, LIBRARIES, until, useRedis } from '../../support/redis.js';
import { unreliable } from './unreliable.js';

jest.setTimeout(60_000);

const ttlMs = 3_600_000;
const MIB = 2 ** 20;
const BYTES_PER_MS = 2000;
/** Each value below takes longer than this to cross the link whole. */
const timeoutMs = 1200;
const large = Buffer.from(Uint32Array.from({ length: (3 * MIB) / 4 }, (_, n) => n).buffer);
const termsOf = (kind) => ({ kind, maxBytes: 8 * MIB, ttlMs });
const logOf = (store, key = 'k') => store.logs.at('heavy', key, Date.now);
const recordsOf = (store) => store.records('test', { maxBytes: 64 * MIB });

const throttle = () =>
  new Transform({
    transform: (chunk, _, done) => setTimeout(done, chunk.length / BYTES_PER_MS, null, chunk),
  });

describeRedis('large values', () => {
  const redis = useRedis();
  const proxies = [];
  afterEach(() => {
    for (const proxy of proxies.splice(0)) proxy.close();
    jest.restoreAllMocks();
  });

  async function behindSlowLink(library) {
    const host = '127.0.0.1';
    const proxy = createServer((near) => {
      const far = connect(redis.server.port, host);
      for (const socket of [near, far]) socket.setMaxListeners(20);
      pipeline(near, throttle(), far, throttle(), near, () => {});
    }).listen(0, host);
    proxies.push(proxy);
    await once(proxy, 'listening');
    const { port } = proxy.address();
    const clientOptions = library === 'ioredis' ? { port } : { url: `redis://${host}:${port}` };
    return redis.store({ library, clientOptions, timeoutMs });
  }

  /** Rejects if any small write fails while the work is under way. */
  async function besideSmallWrites(store, work) {
    const state = { working: true };
    const write = async () => {
      while (state.working) await recordsOf(store).write('light', 'k', { ttlMs }, 0);
    };
    return (await Promise.all([work.finally(() => (state.working = false)), write()]))[0];
  }

  describe.each(LIBRARIES)('over a slow link through %s, fail nobody:', (library) => {
    test('a record, written and then shown to a rival', async () => {
      const store = await behindSlowLink(library);
      const claim = (set) =>
        recordsOf(store).write('heavy', 'k', { when: 'absent', set, ttlMs }, 0);
      await besideSmallWrites(store, claim({ large }));
      const { outcome, fields } = await besideSmallWrites(store, claim({}));
      expect([outcome, fields.large.equals(large)]).toEqual(['unmet', true]);
    });

    test('one event, written and then read', async () => {
      const store = await behindSlowLink(library);
      const writer = logOf(store).open(termsOf('feed'));
      writer.append(large);
      await besideSmallWrites(store, writer.end());
      const { chunks } = await besideSmallWrites(store, logOf(store).read(0));
      expect(chunks.map((chunk) => chunk.equals(large))).toEqual([true]);
    });
  });

  test('many pages at once, over a slow link, fail nobody', async () => {
    const store = await behindSlowLink('node-redis');
    const logs = Array.from({ length: 48 }, (_, n) => logOf(store, `k${n}`));
    const page = large.subarray(0, 2 ** 16);
    const write = (log) => {
      const writer = log.open(termsOf('bytes'));
      writer.append(page);
      return writer.end();
    };
    await besideSmallWrites(store, Promise.all(logs.map(write)));
    const pages = await besideSmallWrites(store, Promise.all(logs.map((log) => log.read(0))));
    expect(pages.every(({ chunks }) => chunks[0].equals(page))).toBe(true);
  });

  test.each([2 ** 16, 2 ** 18])(
    "another owner's %i bytes do not wait for all of a heavy one's",
    async (length) => {
      const records = recordsOf(await redis.store());
      const finished = [];
      const write = async (owner, n) => {
        await records.write(owner, `k${n}`, { set: { body: large.subarray(0, length) }, ttlMs }, 0);
        finished.push(owner);
      };
      await Promise.all([...Array(60).fill('heavy'), 'light'].map(write));
      expect(finished.indexOf('light')).toBeLessThan(20);
    },
  );

  test('a message keeps its place in its channel, and holds up no other channel', async () => {
    const [sender, hearer] = [await behindSlowLink('ioredis'), await redis.store()];
    const heard = [];
    for (const channel of ['a', 'b'])
      await hearer.subscribe(channel, (text) => heard.push(text.length)).ready;
    const first = sender.publish('a', 'x'.repeat(3 * MIB));
    await Promise.all([first, sender.publish('a', 'aa'), sender.publish('b', 'b')]);
    await until(() => heard.length === 3);
    expect(heard).toEqual([1, 3 * MIB, 2]);
  });

  test('past 64 MiB of unsent messages, only large ones are refused', async () => {
    jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const store = await redis.store();
    const sent = Array.from({ length: 17 }, () => store.publish('a', 'x'.repeat(4 * MIB)));
    const results = await Promise.allSettled([...sent, store.publish('a', 'small')]);
    expect(results.flatMap(({ reason }, at) => (reason ? at : []))).toEqual([16]);
  });

  test('text is measured in bytes', async () => {
    const client = await redis.client('ioredis');
    const network = unreliable(client);
    const records = recordsOf(await redis.store({ client }));
    await records.write('heavy', 'k', { set: { text: '鍵'.repeat(120_000) }, ttlMs }, 0);
    const lengths = network.sent.flat().map((each) => Buffer.byteLength(each));
    expect(Math.max(...lengths)).toBe(2 ** 17);
  });

  test('a change to a large record applies once, and leaves no transfer behind', async () => {
    const records = recordsOf(await redis.store());
    await records.write('heavy', 'k', { set: { large }, ttlMs }, 0);
    const { fields } = await records.write('heavy', 'k', { add: { n: 1 }, ttlMs }, 0);
    expect([fields.n, fields.large.equals(large)]).toEqual([1, true]);
    expect(await redis.server.command('KEYS', `${redis.prefix}*transfer*`)).toEqual([]);
  });

  test('a transfer of which Redis has lost a part stores nothing', async () => {
    jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const client = await redis.client('ioredis');
    const network = unreliable(client);
    const records = recordsOf(await redis.store({ client }));
    jest.spyOn(network.sent, 'push').mockImplementation((args) => {
      if (args.some((arg) => String(arg).startsWith('[["transfer"'))) void client.del(args[1]);
    });
    const writing = records.write('heavy', 'k', { set: { large }, ttlMs }, 0);
    await expect(writing).rejects.toThrow(StoreUnavailableError);
    expect(await records.read('heavy', 'k', 0)).toBeUndefined();
  });
});
