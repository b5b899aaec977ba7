import { afterEach, beforeEach, describe, expect, jest, test } from '@jest/globals';
import { StoreUnavailableError } from 'sessionward';
import { LEASE_MS } from '../../../lib/store/redis/lua/logs.js';
import { describeRedis, LIBRARIES, until, useRedis } from '../../support/redis.js';
import { follow, readAll } from '../read-log.js';
import { unreliable } from './unreliable.js';

jest.setTimeout(60_000);

const KINDS = ['bytes', 'events', 'feed'];
const termsOf = (kind, more) => ({ kind, maxBytes: 2 ** 23, ttlMs: 3_600_000, ...more });
const logOf = (store, key = 'k') => store.logs.at('alice', key, Date.now);
const pass = (ms, end = Date.now() + ms) => until(() => Date.now() > end);

describeRedis('logs in Redis', () => {
  const redis = useRedis();
  beforeEach(() => void jest.spyOn(process, 'emitWarning').mockImplementation(() => {}));
  afterEach(() => jest.restoreAllMocks());

  async function instance(options) {
    const client = await redis.client('ioredis');
    const network = unreliable(client);
    return { network, store: await redis.store({ client, ...options }) };
  }

  describe.each(KINDS)('of kind %s', (kind) => {
    test('a reader that hears no messages still gets everything', async () => {
      const [writing, reading] = [await instance(), await instance()];
      writing.network.deaf = reading.network.deaf = true;
      const writer = logOf(writing.store).open(termsOf(kind));
      await writer.flush();
      const reader = follow(logOf(reading.store));
      await until(() => reader.epoch);
      writer.append('a');
      await until(() => reader.text === 'a');
      await writer.end();
      expect(await reader.done).toBe('ended');
    });

    test('a write whose answer was lost is not doubled, and later ones keep their order', async () => {
      const [{ store, network }, reading] = [await instance(), await instance()];
      const writer = logOf(store).open(termsOf(kind));
      await writer.flush();
      network.state = 'losing answers';
      for (const chunk of ['a', 'b']) {
        writer.append(chunk);
        await expect(writer.flush()).rejects.toThrow(StoreUnavailableError);
      }
      writer.append('c');
      await expect(writer.end()).rejects.toThrow(StoreUnavailableError);
      network.state = 'up';
      const reader = follow(logOf(reading.store));
      expect([await reader.done, reader.text]).toEqual(['ended', 'abc']);
    });

    test('text reaches a follower with its announcement, and other bytes are fetched', async () => {
      const [writing, reading] = [await instance(), await instance()];
      jest.spyOn(globalThis, 'setInterval').mockImplementation(() => setTimeout(() => {}));
      const writer = logOf(writing.store).open(termsOf(kind));
      await writer.flush();
      const log = logOf(reading.store);
      const woken = jest.fn();
      const unwatch = log.watch(woken);
      await until(() => woken.mock.calls.length > 0);
      let cursor = (await log.read(0)).next;
      async function fetchesFor(...chunks) {
        woken.mockClear();
        reading.network.sent.length = 0;
        for (const chunk of chunks) writer.append(chunk);
        await writer.flush();
        await until(() => woken.mock.calls.length > 0);
        const page = await log.read(cursor);
        const fetches = reading.network.sent.filter((args) => /readLog/.test(args)).length;
        expect(page).toEqual(await logOf(reading.store).read(cursor));
        expect(Buffer.concat(page.chunks)).toEqual(Buffer.concat(chunks));
        cursor = page.next;
        return fetches;
      }
      expect(await fetchesFor(Buffer.from('\ufeffé\n"\0/'), Buffer.from('鍵 😀'))).toBe(0);
      expect(await fetchesFor(Buffer.from([0xff, 0xc3]))).toBe(1);
      unwatch();
    });

    test('close stores what is waiting', async () => {
      const [writing, reading] = [await instance(), await instance()];
      logOf(writing.store).open(termsOf(kind)).append('a');
      await writing.store.close();
      writing.network.state = 'cut';
      expect((await readAll(logOf(reading.store))).text).toBe('a');
    });

    test('a large answer moves in pieces', async () => {
      const { store, network } = await instance();
      const writer = logOf(store).open(termsOf(kind));
      if (kind === 'bytes') writer.append(Buffer.alloc(2 ** 22));
      else for (let n = 0; n < 1024; n++) writer.append(Buffer.alloc(2 ** 12));
      await writer.end();
      expect(Math.max(...network.sent.map((args) => args.join('').length))).toBeLessThan(2 ** 17);
    });
  });

  describe.each(['bytes', 'events'])('a log of %s that is followed ahead of Redis', (kind) => {
    /** The writer's clock stands still, so that it stores only when it is asked to. */
    async function setUp() {
      const [writing, reading] = [await instance(), await instance()];
      jest.spyOn(performance, 'now').mockReturnValue(performance.now());
      const writer = logOf(writing.store).open(termsOf(kind));
      await writer.flush();
      await writing.store.subscribe('any', () => {}).ready;
      const reader = follow(logOf(reading.store));
      let text = '';
      async function say(...words) {
        for (const word of words) writer.append(word);
        text += words.join('');
        await until(() => reader.text.length >= text.length);
      }
      const stored = async () => (await logOf(reading.store).read(Infinity)).last;
      await until(async () => (await say('.'), (await stored()) < text.length));
      return { writer, writing, reading, reader, say, stored, text: () => text };
    }

    test('is neither doubled nor cut by a poll, or by being stored', async () => {
      const { writer, reading, reader, say, stored, text } = await setUp();
      const before = await stored();
      await say('é', '😀');
      const polls = () => reading.network.sent.filter((args) => /readLog/.test(args)).length;
      const earlierPolls = polls();
      performance.now.mockReturnValue(performance.now() + 1000);
      await until(() => polls() > earlierPolls);
      await say('a');
      expect(await stored()).toBe(before);
      writer.append('b');
      await writer.end();
      expect([await reader.done, reader.text]).toEqual(['ended', `${text()}b`]);
    });

    test('has its messages arrive in order while large values wait their turn', async () => {
      const { writer, writing, reading, reader, say, text } = await setUp();
      const records = writing.store.records('test', { maxBytes: 2 ** 30 });
      const large = { set: { text: 'x'.repeat(100_000) }, ttlMs: 3_600_000 };
      const release = writing.network.hold(/withLargeReply/);
      const writes = [1, 2, 3, 4, 5, 6].map((key) => records.write('bob', `${key}`, large, 0));
      await until(() => writing.network.held > 0);
      reading.network.sent.length = 0;
      // This is short enough for a message, though as JSON it counts as large.
      await say('\n'.repeat(5000));
      await say('a');
      expect([reader.text, reading.network.sent.join()]).toEqual([
        text(),
        expect.not.stringMatching(/readLog/),
      ]);
      release();
      await Promise.all([...writes, writer.end()]);
    });

    test('is stored for a reader that has missed a message', async () => {
      const { writer, reading, reader, text } = await setUp();
      reading.network.deaf = true;
      const missed = reading.network.missed;
      writer.append('a');
      await until(() => reading.network.missed > missed);
      reading.network.deaf = false;
      writer.append('b');
      await until(() => reader.text === `${text()}ab`);
      await writer.end();
      expect(await reader.done).toBe('ended');
    });

    test('is stored for a reader that arrives on a third instance', async () => {
      const { writer, reader, text } = await setUp();
      const newcomer = follow(logOf((await instance()).store));
      await until(() => newcomer.text === text());
      await writer.end();
      expect(await Promise.all([reader.done, newcomer.done])).toEqual(['ended', 'ended']);
    });
  });

  test.each(['events', 'feed'])(
    'a follower gets a whole burst of %s past the limit',
    async (kind) => {
      const [writing, reading] = [await instance(), await instance()];
      const writer = logOf(writing.store).open(termsOf(kind, { maxBytes: 2000 }));
      await writer.flush();
      const reader = follow(logOf(reading.store));
      await until(() => reader.epoch);
      for (let n = 0; n < 100; n++) writer.append('x'.repeat(1000));
      await until(async () => (await logOf(reading.store).read(Infinity)).first === 99);
      await writer.end();
      await reader.done;
      expect(reader.text).toHaveLength(100_000);
    },
  );

  test.each(['events', 'feed'])(
    'a last burst of %s is trimmed and weighed again, though its reader has left',
    async (kind) => {
      const [writing, reading] = [await instance(), await instance()];
      const writer = logOf(writing.store).open(termsOf(kind, { maxBytes: 2000 }));
      await writer.flush();
      await logOf(reading.store).read(0);
      for (let n = 0; n < 100; n++) writer.append('x'.repeat(1000));
      await writer.end();
      expect((await writing.store.logs.usage(0)).bytes).toBeGreaterThan(100_000);
      await until(async () => (await writing.store.logs.usage(0)).bytes < 3000);
      const [content] = await redis.server.command('KEYS', `${redis.prefix}*:content`);
      expect(await redis.server.command('LLEN', content)).toBe(1);
    },
  );

  test("a burst on one feed takes no room from a quiet one's events", async () => {
    const { store } = await instance({ maxLogBytes: 2 ** 20 });
    const [busy, quiet] = ['busy', 'quiet'].map((key) => logOf(store, key).open(termsOf('feed')));
    for (let n = 0; n < 3000; n++) busy.append('x'.repeat(1000));
    for (let n = 0; n < 9; n++) logOf(store, `other ${n}`).open(termsOf('feed')).append('a');
    for (const text of ['1', '2']) quiet.append(text);
    await quiet.flush();
    expect((await readAll(logOf(store, 'quiet'))).text).toBe('12');
  });

  test('an event that finds no room shows as a gap, and the last one still arrives', async () => {
    const { store, network } = await instance({ maxLogBytes: 20_000 });
    const writer = logOf(store).open(termsOf('feed'));
    writer.append('1');
    await writer.flush();
    network.state = 'cut';
    logOf(store, 'busy').open(termsOf('feed')).append('x'.repeat(25_000));
    writer.append('2');
    writer.append('3');
    await expect(writer.end()).rejects.toThrow(StoreUnavailableError);
    network.state = 'up';
    await until(async () => (await logOf(store).read(0)).state === 'ended');
    expect(await logOf(store).read(0)).toMatchObject({ first: 2, chunks: [Buffer.from('3')] });
  });

  test('clear forgets the events that are waiting', async () => {
    const { store, network } = await instance();
    const writer = logOf(store).open(termsOf('feed'));
    // This lets the store find out that there is no earlier format to clear first.
    await store.dropSession('alice', 's');
    network.state = 'cut';
    writer.append('old');
    await expect(writer.flush()).rejects.toThrow(StoreUnavailableError);
    await expect(store.clear()).rejects.toThrow(StoreUnavailableError);
    network.state = 'up';
    writer.append('new');
    await until(() => writer.flush().then(() => true));
    expect((await readAll(logOf(store))).text).toBe('new');
  });

  test("a reader's arrival makes the writer send, with no wait for its timer", async () => {
    const [writing, reading] = [await instance(), await instance()];
    jest.spyOn(globalThis, 'setInterval').mockImplementation(() => setTimeout(() => {}));
    const writer = logOf(writing.store).open(termsOf('bytes'));
    await writer.flush();
    await writing.store.subscribe('any', () => {}).ready;
    writer.append('a');
    const reader = follow(logOf(reading.store));
    await until(() => reader.text);
    await writer.end();
    expect([await reader.done, reader.text]).toEqual(['ended', 'a']);
  });

  test('many readers on one instance share their reads', async () => {
    const [writing, reading] = [await instance(), await instance()];
    const writer = logOf(writing.store).open(termsOf('bytes'));
    await writer.flush();
    const readers = Array.from({ length: 200 }, () => follow(logOf(reading.store)));
    writer.append('a');
    await until(() => readers.every(({ text }) => text === 'a'));
    await writer.end();
    await Promise.all(readers.map(({ done }) => done));
    expect(reading.network.sent.join().match(/readLog/g).length).toBeLessThan(50);
  });

  test('a reader beside the writer is served with Redis away, and sees the end only then', async () => {
    const { store, network } = await instance({ timeoutMs: 300 });
    network.state = 'hanging';
    const writer = logOf(store).open(termsOf('bytes'));
    const reader = follow(logOf(store));
    writer.append('a');
    const ending = writer.end();
    expect(await logOf(store).read(0)).toMatchObject({ state: 'open', last: 1 });
    await expect(ending).rejects.toThrow(StoreUnavailableError);
    expect([await reader.done, reader.text]).toEqual(['ended', 'a']);
  });

  test.each([
    ['everything', '*'],
    ['the content', '*:content'],
  ])('a writer restores its log where Redis has lost %s', async (_, pattern) => {
    const [writing, reading] = [await instance(), await instance()];
    const writer = logOf(writing.store).open(termsOf('bytes'));
    writer.append('abc');
    await writer.flush();
    const { command } = redis.server;
    await command('DEL', ...(await command('KEYS', redis.prefix + pattern)));
    writer.append('d');
    await writer.end();
    expect((await readAll(logOf(reading.store))).text).toBe('abcd');
  });

  test('what waits for a feed is bounded, and its loss shows as a trim', async () => {
    const [{ store, network }, reading] = [
      await instance({ maxLogBytes: 20_000 }),
      await instance(),
    ];
    const writer = logOf(store).open(termsOf('feed'));
    network.state = 'cut';
    for (let n = 0; n < 1000; n++) writer.append(String(n).padEnd(1000));
    for (let n = 0; n < 30; n++) logOf(store, `other ${n}`).open(termsOf('feed')).append('a');
    const refused = logOf(store, 'last').open(termsOf('feed'));
    await expect(refused.flush()).rejects.toThrow(/too much is waiting/);
    network.state = 'up';
    const page = await until(() => logOf(reading.store).read(0));
    expect(page.last).toBe(1000);
    expect(page.first).toBeGreaterThan(980);
    expect(Number(page.chunks[0])).toBe(page.first);
  });

  test("a dead writer's log reads as broken, and a quiet one's does not", async () => {
    const [dying, quiet, reading] = [await instance(), await instance(), await instance()];
    const writers = [logOf(quiet.store, 'quiet'), logOf(dying.store)].map((log) =>
      log.open(termsOf('bytes')),
    );
    for (const writer of writers) {
      writer.append('a');
      await writer.flush();
    }
    const readers = [follow(logOf(reading.store, 'quiet')), follow(logOf(reading.store))];
    dying.network.state = 'cut';
    expect([await readers[1].done, readers[1].text]).toEqual(['broken', 'a']);
    await pass(1500);
    await writers[0].end();
    expect(await readers[0].done).toBe('ended');
  });

  test('an outage longer than the lease breaks nothing, though the readers are back first', async () => {
    const { store, network } = await instance({ timeoutMs: 500 });
    const writers = KINDS.map((kind) => logOf(store, kind).open(termsOf(kind)));
    const others = await Promise.all(
      LIBRARIES.map((library) => redis.store({ library, timeoutMs: 500 })),
    );
    for (const writer of writers) await until(() => writer.flush().then(() => true));
    const readers = others.flatMap((other) => KINDS.map((kind) => follow(logOf(other, kind))));
    await until(() => readers.every(({ epoch }) => epoch));

    for (const writer of writers) writer.append('before ');
    network.state = 'cut';
    await redis.server.stop();
    for (const writer of writers) writer.append('during ');
    await pass(LEASE_MS);
    await redis.server.start();
    const page = await until(() => logOf(others[1], 'bytes').read(0));
    network.state = 'up';
    expect(page.state).toBe('open');
    for (const writer of writers) {
      writer.append('after');
      await writer.end().catch(() => {});
    }
    for (const reader of readers) {
      expect([await reader.done, reader.text]).toEqual(['ended', 'before during after']);
    }
  });
});
