import { expect, test } from '@jest/globals';
import { idempotencyKey, memoryStore } from 'sessionward';
import { testRegistry } from '../support/registry.js';
import { disconnect, eventually, guardedApp } from './guarded-app.js';

const MIB = 2 ** 20;
const NOT_REPLAYABLE = { status: 409, code: 'idempotency_not_replayable' };
const ANN = { principal: 'ann' };
const BOB = { principal: 'bob' };
const many = (count, make) => Array.from({ length: count }, (_, number) => make(number));

/** Work that goes on until `finish` is called. */
function slowWork() {
  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  return { work: () => finished, finish };
}

test('a principal runs at most 10,000 writes at once, and keeps nobody else out', async () => {
  const { run } = idempotencyKey({ registry: testRegistry().registry });
  const { work, finish } = slowWork();
  const quick = (caller, key) => run(caller, key, {}, () => key);
  await quick(ANN, 'early');
  const running = many(10_000, (key) => run({ ...ANN, session: key }, 'k', {}, work));

  expect(await quick(ANN, 'late')).toMatchObject({
    status: 429,
    code: 'idempotency_too_many_running',
    retryAfterMs: 1000,
  });
  expect((await quick(ANN, 'early')).outcome).toBe('replayed');
  expect((await quick(BOB, 'late')).outcome).toBe('ran');
  finish();
  await Promise.all(running);
  expect((await quick(ANN, 'late')).outcome).toBe('ran');
});

test('with no principal that limit goes by address, so new credentials do not lift it', async () => {
  const { guard, send, clock } = await guardedApp();
  const { work } = slowWork();
  many(10_000, (key) => guard.run({ address: '127.0.0.1', owner: `o${key}` }, 'k', {}, work));
  const sent = { headers: { Authorization: 'Bearer new' } };
  expect(await send(sent)).toMatchObject({ status: 429, headers: { 'x-should-retry': 'true' } });
  expect((await send({ headers: { 'X-Test-Login': 'ann' } })).status).toBe(201);

  clock.advance(600_000);
  await eventually(async () => (await send(sent)).status === 201);
});

test("one principal's waiting duplicates leave room for another's", async () => {
  const { run } = idempotencyKey({ registry: testRegistry().registry, waitMs: 60_000 });
  const { work, finish } = slowWork();
  const anns = many(10_100, (number) => run(ANN, `k${number % 100}`, {}, work));
  const bobs = many(2, () => run(BOB, 'k', {}, work));
  finish();
  const replays = async (results) =>
    (await Promise.all(results)).filter(({ outcome }) => outcome === 'replayed').length;
  expect([await replays(anns), await replays(bobs)]).toEqual([2000, 1]);
});

test('no crowd of addresses takes the places of a principal that waits', async () => {
  const { run } = idempotencyKey({ registry: testRegistry().registry, waitMs: 60_000 });
  const { work, finish } = slowWork();
  const stranger = (number) => ({ address: `10.0.0.${number % 50}`, owner: `o${number % 50}` });
  const crowd = many(12_000, (number) => run(stranger(number), 'k', {}, work));
  const anns = many(2, () => run(ANN, 'k', {}, work));
  await new Promise(setImmediate);
  finish();
  expect((await Promise.all(anns)).map(({ outcome }) => outcome)).toEqual(['ran', 'replayed']);
  expect((await Promise.all(crowd)).filter(({ code }) => code)).toHaveLength(1950);
});

test('no crowd of addresses fills the store with running writes', async () => {
  const store = memoryStore({ maxIdempotencyBytes: MIB });
  const { run } = idempotencyKey({ registry: testRegistry({ store }).registry });
  const { work } = slowWork();
  many(5000, (number) => run({ address: `a${number}`, owner: `o${number}` }, 'k', {}, work));
  await new Promise(setImmediate);
  expect((await run(ANN, 'k', {}, () => {})).outcome).toBe('ran');
  expect((await run({ address: 'a4000', owner: 'o4000' }, 'k', { n: 2 }, work)).status).toBe(422);
});

test('unfinished answers hold maxLogBytes in all, and the oldest gives way', async () => {
  const { begin, send, run, registry, clock } = await guardedApp({
    store: memoryStore({ maxLogBytes: 128 * MIB }),
    handler: null,
    maxResponseBytes: 128 * MIB,
  });
  const held = async () => Math.floor((await registry.snapshot()).logs.bytes / MIB);
  const responses = [];
  for (const [key, size] of Object.entries({ large: 100, medium: 27, small: 2 })) {
    const client = begin({ key });
    const { res } = await run(responses.length + 1);
    await disconnect(client, res);
    res.write(Buffer.alloc(size * MIB));
    responses.push(res);
  }
  expect(await held()).toBe(29);
  expect(await send({ key: 'large' })).toMatchObject(NOT_REPLAYABLE);
  responses[2].end();
  expect((await send({ key: 'small' })).bytes).toHaveLength(2 * MIB);

  clock.advance(600_000);
  await eventually(async () => (await held()) === 0);
});

test("one principal's many unfinished answers do not push out another's larger one", async () => {
  const { begin, send, run } = await guardedApp({
    store: memoryStore({ maxLogBytes: 128 * MIB }),
    handler: null,
    maxResponseBytes: 128 * MIB,
  });
  const sent = (user, key) => ({ key, headers: { 'X-Test-Login': user } });
  const writes = [['bob', 40], ...many(3, () => ['ann', 30])];
  for (const [at, [user, size]] of writes.entries()) {
    const client = begin(sent(user, `k${at}`));
    const { res } = await run(at + 1);
    await disconnect(client, res);
    res.write(Buffer.alloc(size * MIB));
  }
  (await run(1)).res.end();
  expect((await send(sent('bob', 'k0'))).status).toBe(200);
  expect(await send(sent('ann', 'k1'))).toMatchObject(NOT_REPLAYABLE);
});
