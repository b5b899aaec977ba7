import { describe, expect, test } from '@jest/globals';
import express from 'express';
import { guardedApp } from './guarded-app.js';
import { STORES } from './stores.js';

describe('key(req)', () => {
  const key = (req) => req.body.message?.id;
  const sent = (id, more) => ({ key: null, body: { message: { id } }, ...more });

  test.each([
    ['text', key, 'm1'],
    ['a number', key, 7],
    ['a promise', async (req) => key(req), 'm1'],
  ])('may give %s', async (_, key, id) => {
    const { send } = await guardedApp({ key });
    await send(sent(id));
    expect((await send(sent(id, { key: 'ignored' }))).replayed).toBe(true);
    expect((await send(sent('m2'))).replayed).toBe(false);
  });

  test('may find none, a malformed one, or throw', async () => {
    const { send, runs } = await guardedApp({ key: (req) => req.body.message.id, required: true });
    expect((await send(sent(null))).code).toBe('idempotency_key_missing');
    expect((await send(sent({}))).code).toBe('idempotency_key_invalid');
    expect((await send()).status).toBe(500);
    expect(runs).toEqual([]);
  });
});

test('fingerprint(req) alone says what must stay the same', async () => {
  const { send } = await guardedApp({ fingerprint: async (req) => req.body.params });
  await send({ body: { id: 1, params: { a: 1, b: 2 } } });
  const retry = { path: '/write?try=2', body: { id: 2, params: { b: 2, a: 1 } } };
  expect((await send(retry)).replayed).toBe(true);
  expect((await send({ body: { id: 1, params: { a: 2 } } })).status).toBe(422);
});

test('fingerprint(req) serves a body that earlier middleware has taken', async () => {
  const swallow = (req, _res, next) => req.resume().on('end', next);
  const { send } = await guardedApp({ before: [swallow], fingerprint: (req) => req.get('digest') });
  await send({ headers: { Digest: 'a' } });
  expect((await send({ headers: { Digest: 'a' } })).replayed).toBe(true);
  expect((await send({ headers: { Digest: 'b' } })).status).toBe(422);
});

describe.each(STORES)('on %s', (_, makeStore) => {
  const firstRun = (first) =>
    guardedApp({
      store: makeStore(),
      handler: (req, res, run) => (run === 1 ? first(req.idempotency, res) : res.send('again')),
    });

  test('keep() has a later throw replayed', async () => {
    const { send } = await firstRun(({ keep }) => (keep(), JSON.parse('{')));
    const { text } = await send();
    expect(await send()).toMatchObject({ status: 500, text, replayed: true });
  });

  test('after keep(), a duplicate waits for the head', async () => {
    const { send, run, arrived } = await firstRun(({ keep }) => keep());
    const answers = [send(), send()];
    await arrived(2);
    (await run(1)).res.status(502).send('failed');
    expect(await Promise.all(answers)).toMatchObject([{ status: 502 }, { status: 502 }]);
  });

  test.each([
    ['before the answer', ({ release }, res) => (release(), res.end('first'))],
    ['during it', ({ release }, res) => (res.write('fir'), release(), res.end('st'))],
    ['after it', ({ release }, res) => (res.end('first'), release())],
    ['after keep()', ({ keep, release }, res) => (keep(), release(), res.end('first'))],
  ])('release() %s frees the key, though the status is 200', async (_, first) => {
    const { send, registry } = await firstRun(first);
    expect(await send()).toMatchObject({ status: 200, text: 'first' });
    expect((await send()).text).toBe('again');
    expect((await registry.snapshot()).logs.entries).toBe(0);
  });
});

test.each([{ key: null }, { method: 'GET' }])('both do nothing on %j', async (sent) => {
  const handler = ({ idempotency }, res) => (idempotency.keep(), idempotency.release(), res.end());
  const { send } = await guardedApp({ before: [express.json()], handler });
  expect((await send(sent)).status).toBe(200);
});
