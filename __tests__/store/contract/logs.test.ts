import { randomBytes } from 'node:crypto';
import { beforeEach, describe, expect, test } from '@jest/globals';
import { until } from '../../support/redis.js';
import { follow, readAll } from '../read-log.js';
import { AWKWARD_TEXT } from './awkward-text.js';
import { describeEachStore } from './stores.js';

const ALICE = 'principal:alice';
const BOB = 'principal:bob';
const HOUR = 3_600_000;
const MIB = 2 ** 20;
const numbers = (from, to) => Array.from({ length: to - from }, (_, n) => String(from + n));

describeEachStore(({ open, now, pass }) => {
  let store, other;
  beforeEach(async () => void ([store, other] = await open()));

  const here = (key = 'k', owner = ALICE) => store.logs.at(owner, key, now);
  const there = (key = 'k', owner = ALICE) => other.logs.at(owner, key, now);
  const terms = (kind, more) => ({ kind, maxBytes: 8 * MIB, ttlMs: HOUR, ...more });

  describe.each(['bytes', 'events', 'feed'])('a log of kind %s', (kind) => {
    test('exists for every instance once flushed, and is read from any cursor', async () => {
      expect(await there().read(0)).toBeUndefined();
      const writer = here().open(terms(kind));
      await writer.flush();
      const empty = await there().read(0);
      const epoch = expect.stringMatching(/^[\w-]{12}$/);
      expect(empty).toEqual({ epoch, state: 'open', first: 0, last: 0, chunks: [], next: 0 });

      for (const chunk of ['a', Buffer.from('b'), new Uint8Array([99])]) writer.append(chunk);
      await writer.end();
      writer.append('too late');
      const figures = { epoch: empty.epoch, state: 'ended', first: 0, last: 3, next: 3 };
      for (const log of [here(), there()]) {
        expect((await readAll(log, 1)).text).toBe('bc');
        for (const after of [3, 4, Infinity]) {
          expect(await log.read(after)).toEqual({ ...figures, chunks: [] });
        }
      }
      expect(writer.broken).toBe(false);
    });

    test('is followed live, here and elsewhere, from before it exists', async () => {
      const readers = [follow(here()), follow(there()), follow(there())];
      const writer = here().open(terms(kind));
      for (const n of numbers(0, 3)) {
        writer.append(n);
        await until(() => readers.every(({ text }) => text.endsWith(n)));
      }
      await writer.end();
      for (const reader of readers)
        expect([await reader.done, reader.text]).toEqual(['ended', '012']);
    });

    test('takes a copy of any bytes, and gives a large answer back in pages', async () => {
      const body = randomBytes(MIB);
      const writer = here().open(terms(kind));
      const reused = Buffer.alloc(4096);
      for (let at = 0; at < MIB; at += 4096) {
        body.copy(reused, 0, at);
        writer.append(reused);
      }
      await writer.end();
      const { chunks, pages } = await readAll(there());
      expect(Buffer.concat(chunks).equals(body)).toBe(true);
      expect(pages).toBeGreaterThanOrEqual(16);
    });

    test('reads as broken once aborted, and an end does not undo that', async () => {
      const writer = here().open(terms(kind));
      writer.append('a');
      await writer.flush();
      const reader = follow(there());
      await writer.abort();
      await writer.end();
      expect(await reader.done).toBe('broken');
      expect((await here().read(0)).state).toBe('broken');
      expect(writer.broken).toBe(kind !== 'feed');
    });

    test('stays ended when aborted afterwards, and then expires', async () => {
      const [kept, brief] = [
        here().open(terms(kind)),
        here('brief').open(terms(kind, { ttlMs: 20 })),
      ];
      await Promise.all([kept.end(), brief.end()]);
      await kept.abort();
      await pass(20);
      expect((await there().read(0)).state).toBe('ended');
      for (const log of [here('brief'), there('brief')]) expect(await log.read(0)).toBeUndefined();
    });

    test("goes with its owner's session, unless it is another tenant's", async () => {
      const logs = [
        ['gone', ALICE, { session: 's', tenant: 'ours' }],
        ['gone too', ALICE, { session: 's' }],
        ['tenant', ALICE, { session: 's', tenant: 'theirs' }],
        ['session', ALICE, { session: 't' }],
        ['owner', BOB, { session: 's' }],
      ];
      for (const [key, owner, more] of logs) await here(key, owner).open(terms(kind, more)).flush();
      await other.dropSession(ALICE, 's', 'ours');
      const pages = await Promise.all(logs.map(([key, owner]) => there(key, owner).read(0)));
      expect(pages.map(Boolean)).toEqual([false, false, true, true, true]);
    });
  });

  describe.each(['bytes', 'events'])('a log of kind %s, with its one writer,', (kind) => {
    test("is read at once in the writer's process, and outlives its time while open", async () => {
      const writer = here().open(terms(kind, { ttlMs: 1 }));
      writer.append('a');
      expect((await readAll(here())).text).toBe('a');
      await writer.flush();
      await pass(5);
      expect((await readAll(there())).text).toBe('a');
    });

    test.each(['here', 'elsewhere'])('breaks its writer when deleted %s', async (where) => {
      const writer = here().open(terms(kind));
      await writer.flush();
      const readers = [follow(here()), follow(there())];
      await until(() => readers.every(({ epoch }) => epoch));
      await (where === 'here' ? here() : there()).delete();
      for (const reader of readers) expect(await reader.done).toBe('gone');
      expect(writer.broken).toBe(true);
      writer.append('a');
      await writer.end();
      expect(await there().read(0)).toBeUndefined();
    });
  });

  test('bytes break the log past its limit, and not at it', async () => {
    const writer = here().open(terms('bytes', { maxBytes: 4 }));
    writer.append('éé');
    expect(writer.broken).toBe(false);
    writer.append('!');
    expect(writer.broken).toBe(true);
    await writer.end();
    expect((await there().read(0)).state).toBe('broken');
  });

  describe.each(['events', 'feed'])('events in a log of kind %s', (kind) => {
    test('stay whole, be they empty or larger than a page', async () => {
      const events = ['', 'x'.repeat(200_000), 'é'];
      const writer = here().open(terms(kind));
      for (const event of events) writer.append(event);
      await writer.flush();
      expect((await readAll(there())).chunks.map(String)).toEqual(events);
    });

    test('leave oldest first past the limit, though never the newest', async () => {
      const writer = here().open(terms(kind, { maxBytes: 2500 }));
      for (const n of numbers(0, 5)) writer.append(n.repeat(1000));
      await writer.flush();
      const page = await there().read(1);
      expect(page).toMatchObject({ first: 3, last: 5, next: 5 });
      expect(page.chunks.map((chunk) => String(chunk)[0])).toEqual(['3', '4']);
      writer.append('x'.repeat(3000));
      await writer.flush();
      await until(async () => (await there().read(0)).first === 5);
      expect((await there().read(0)).chunks).toEqual([Buffer.alloc(3000, 'x')]);
    });
  });

  test('two instances and many handles append to a feed, each instance in order', async () => {
    const writers = [here, there].map((at, side) => {
      for (const n of numbers(0, 200)) at().open(terms('feed')).append(`${side}:${n}`);
      return at().open(terms('feed'));
    });
    await Promise.all(writers.map((writer) => writer.flush()));
    const events = (await readAll(there())).chunks.map(String);
    expect((await readAll(here())).chunks.map(String)).toEqual(events);
    for (const side of [0, 1]) {
      const own = events.filter((event) => event.startsWith(side));
      expect(own).toEqual(numbers(0, 200).map((n) => `${side}:${n}`));
    }
  });

  test('a feed begins again, in a new epoch, once deleted or idle', async () => {
    const writer = here().open(terms('feed'));
    const epochs = new Set();
    const expire = async () => {
      const brief = there().open(terms('feed', { ttlMs: 20 }));
      brief.append('last');
      await brief.flush();
      await pass(20);
    };
    for (const end of [() => there().delete(), expire, () => {}]) {
      writer.append('first');
      await writer.flush();
      const page = await there().read(0);
      expect(page.last).toBe(1);
      epochs.add(page.epoch);
      await end();
    }
    expect(epochs.size).toBe(3);
  });

  test('no owner or key can pass for another', async () => {
    const names = AWKWARD_TEXT.flatMap((text) => [
      [text, 'b'],
      ['c', text],
    ]);
    const writes = names.map(([key, owner], n) => {
      const writer = here(key, owner).open(terms('bytes', { session: key, tenant: owner }));
      writer.append(String(n));
      return writer.end();
    });
    await Promise.all(writes);
    for (const [n, [key, owner]] of names.entries()) {
      expect((await readAll(there(key, owner))).text).toBe(String(n));
    }
  });

  test('a full store takes from its heaviest owner, and only trims its open events', async () => {
    [store, other] = await open({ maxLogBytes: 500_000 });
    const write = async (key, owner, kind, bytes, finish = 'end') => {
      const writer = here(key, owner).open(terms(kind));
      for (let at = 0; at < bytes; at += 1000) writer.append('x'.repeat(1000));
      await writer[finish]();
      await store.logs.usage(now());
      return writer;
    };
    await write('light', BOB, 'bytes', 10_000);
    const call = await write('call', ALICE, 'events', 100_000, 'flush');
    for (const key of numbers(0, 9)) await write(key, ALICE, 'bytes', 64_000);

    expect((await store.logs.usage(now())).bytes).toBeLessThan(505_000);
    expect(await there('0').read(0)).toBeUndefined();
    expect((await there('8').read(0)).last).toBe(64_000);
    expect((await there('light', BOB).read(0)).last).toBe(10_000);
    expect(await there('call').read(0)).toMatchObject({ state: 'open', first: 99, last: 100 });
    call.append('result');
    await call.end();
    expect((await readAll(there('call'), 100)).text).toBe('result');
  });

  test("one owner's running answers cannot take the room that spares another's", async () => {
    [store, other] = await open({ maxLogBytes: 1_200_000 });
    const begin = async ({ logs }, owner, key, bytes) => {
      const writer = logs.at(owner, key, now).open(terms('bytes'));
      writer.append(Buffer.alloc(bytes));
      await writer.flush();
      await logs.usage(now());
      return writer;
    };
    for (const key of numbers(0, 9)) await begin(key % 2 ? store : other, ALICE, key, 64_000);
    await begin(store, BOB, 'k', 128_000);
    for (const user of numbers(0, 24)) {
      await (await begin(store, `principal:${user}`, 'k', 32_000)).end();
    }

    expect((await there('k', BOB).read(Infinity))?.state).toBe('open');
    // A writer's own instance serves its copy until it hears of the eviction.
    const alices = () => Promise.all(numbers(0, 9).map((key) => there(key).read(Infinity)));
    await until(async () => (await alices()).filter(Boolean).length === 6);
  });

  test('an open log of events keeps no more than 4 kB once a full store has trimmed it', async () => {
    [store, other] = await open({ maxLogBytes: 100_000 });
    for (const key of numbers(0, 20)) {
      const writer = here(key).open(terms('events'));
      writer.append(Buffer.alloc(30_000));
      await writer.flush();
      await store.logs.usage(now());
    }
    const pages = await Promise.all(numbers(0, 20).map((key) => there(key).read(0)));
    expect(pages.every(({ state }) => state === 'open')).toBe(true);
    expect(pages.flatMap(({ chunks }) => chunks)).toHaveLength(3);
  });

  test('clear removes every log', async () => {
    await here('ended').open(terms('bytes')).end();
    await here('feed').open(terms('feed')).flush();
    expect((await store.logs.usage(now())).entries).toBe(2);
    await other.clear();
    for (const key of ['ended', 'feed']) expect(await here(key).read(0)).toBeUndefined();
    expect(await store.logs.usage(now())).toEqual({ entries: 0, bytes: 0 });
  });
});
