import { once } from 'node:events';
import { PassThrough, pipeline } from 'node:stream';
import { describe, expect, test } from '@jest/globals';
import { memoryStore } from 'sessionward';
import { disconnect, guardedApp } from './guarded-app.js';
import { STORES } from './stores.js';

const MIB = 2 ** 20;
const NOT_REPLAYABLE = {
  status: 409,
  code: 'idempotency_not_replayable',
  headers: { 'x-should-retry': 'false', 'stripe-should-retry': 'false' },
};

describe.each(STORES)('on %s', (_, makeStore) => {
  /** An app whose first answer has begun. A long `waitMs` shows that no refusal waits for it. */
  async function streaming({ write = (res) => res.write('one;'), ...options } = {}) {
    const app = await guardedApp({ handler: null, waitMs: 60_000, store: makeStore(), ...options });
    const first = app.begin();
    const { res, next } = await app.run(1);
    write(res.type('text/event-stream'));
    await first.until('one;');
    return { ...app, first, res, next };
  }

  test('a duplicate gets a running stream from its first byte, and follows it live', async () => {
    const { begin, res, first, decisions } = await streaming();
    const follower = begin();
    await follower.until('one;');
    res.write('two;');
    await follower.until('two;');
    res.end('three');
    expect(await follower.done).toMatchObject({ text: 'one;two;three', replayed: true });
    expect((await first.done).text).toBe('one;two;three');
    expect(decisions).toMatchObject([{ action: 'replay', code: 'idempotency_followed' }]);
  });

  test('a stream goes on for a retry after its first client has gone', async () => {
    const { begin, send, res, first } = await streaming();
    await disconnect(first, res);
    res.write('two;');
    const retry = begin();
    await retry.until('two;');
    res.end('three');
    expect((await retry.done).text).toBe('one;two;three');
    expect((await send()).text).toBe('one;two;three');
  });

  test('a follower that does not read holds up nobody, and loses nothing', async () => {
    const { url, res, first, arrived } = await streaming();
    const headers = { 'Idempotency-Key': 'k', 'Content-Type': 'application/json' };
    const stalled = await fetch(`${url}/write`, { method: 'POST', headers, body: '{"n":1}' });
    for (let count = 0; count < 7 * 1024; count += 1) res.write(Buffer.alloc(1024, count));
    expect((await arrived(2)).writableLength).toBeLessThan(MIB);
    res.end();
    const { bytes } = await first.done;
    expect(bytes.equals(Buffer.from(await stalled.arrayBuffer()))).toBe(true);
  });

  test('a handler that waits for drain still ends after its client has gone', async () => {
    const { send, res, first } = await streaming();
    res.socket.cork();
    const writing = (async () => {
      for (let count = 0; count < 4; count += 1) {
        if (!res.write(Buffer.alloc(MIB))) await once(res, 'drain');
      }
      res.end();
    })();
    await disconnect(first, res);
    await writing;
    expect((await send()).bytes).toHaveLength(4 + 4 * MIB);
  });

  test('after a throw that follows the first write, a retry gets a prompt 409', async () => {
    const { send, begin, res, next, runs } = await streaming();
    const follower = begin();
    await follower.until('one;');
    next(new Error('failed'));
    await once(res, 'close');
    await expect(follower.done).rejects.toThrow('aborted');
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
    expect(runs).toHaveLength(1);
  });

  test('so it does after the source of a pipeline has failed', async () => {
    const source = new PassThrough();
    source.write('one;');
    const { send, res } = await streaming({ write: (res) => pipeline(source, res, () => {}) });
    source.destroy(new Error('failed'));
    await new Promise((resolve) => res.on('close', resolve));
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('so it does after an answer shorter than its Content-Length', async () => {
    const write = (res) => res.set('Content-Length', '10').end('one;');
    const { send } = await streaming({ write });
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('an answer past maxResponseBytes reaches its client whole, and never runs again', async () => {
    const { send, begin, res, first, runs } = await streaming({ maxResponseBytes: 8 });
    const follower = begin();
    res.write('two;');
    await follower.until('two;');
    res.write('!');
    await expect(follower.done).rejects.toThrow('aborted');
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
    res.end();
    expect((await first.done).text).toBe('one;two;!');
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
    expect(runs).toHaveLength(1);
  });
});

test('at most 256 duplicates follow one stream', async () => {
  const { begin, send, run } = await guardedApp({ handler: null });
  begin();
  (await run(1)).res.write('one;');
  await Promise.all(Array.from({ length: 256 }, () => begin().response));
  expect((await send()).code).toBe('idempotency_in_progress');
});

test('silence is no fault while the first client stays', async () => {
  const { begin, run, clock } = await guardedApp({ handler: null });
  begin();
  const { res } = await run(1);
  res.write('one;');
  clock.advance(3_600_000);
  const follower = begin();
  await follower.until('one;');
  res.end();
  expect((await follower.done).status).toBe(200);
});

test('an answer that the store has no room for still never runs again', async () => {
  const { send } = await guardedApp({
    store: memoryStore({ maxIdempotencyBytes: 2000 }),
    handler: (_req, res) => res.send('x'.repeat(2000)),
  });
  expect((await send()).bytes).toHaveLength(2000);
  expect(await send()).toMatchObject(NOT_REPLAYABLE);
});
