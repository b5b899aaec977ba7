import { describe, expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { defaultRegistry, idempotencyKey, readIdempotencyKey } from 'sessionward';
import { guardedApp } from './guarded-app.js';

const inBody = (idempotencyKey) => ({ key: null, body: { n: 1, idempotencyKey } });
const utf8Header = (text) => Buffer.from(text).toString('latin1');

test.each([
  ['bare and quoted', { key: 'a-1' }, { key: '"a-1"' }],
  ['with escapes and a parameter', { key: 'a"\\' }, { key: '"a\\"\\\\";v=1' }],
  ['in the header and in the body', { key: 'a' }, inBody('a')],
  ['in both places and in one', { ...inBody('a'), key: '"a"' }, { key: 'a' }],
  ['beside a null field', { ...inBody(null), key: 'a' }, { key: 'a' }],
  ['in another script', { key: utf8Header('ключ-鍵') }, inBody('ключ-鍵')],
  ['sent twice', { key: ['a,b', '"a,b"'] }, { key: 'a,b' }],
  ['of 255 characters', { key: 'x'.repeat(255) }, inBody('x'.repeat(255))],
])('a key %s is one key', async (_, first, second) => {
  const { send } = await guardedApp();
  expect(await send(first)).toMatchObject({ status: 201, replayed: false });
  expect(await send(second)).toMatchObject({ text: '{"run":1}', replayed: true });
});

test.each([
  ['an empty header', { key: '' }, 'invalid'],
  ['empty quotes', { key: '""' }, 'invalid'],
  ['an open quote', { key: '"abc' }, 'invalid'],
  ['256 characters', { key: 'x'.repeat(256) }, 'invalid'],
  ['a tab', { key: 'a\tb' }, 'invalid'],
  ['a line break', inBody('a\n'), 'invalid'],
  ['only spaces', inBody('  '), 'invalid'],
  ['a number', inBody(7), 'invalid'],
  ['a bad field beside a good header', { ...inBody({}), key: 'a' }, 'invalid'],
  ['a header and a body that disagree', { ...inBody('a'), key: 'b' }, 'ambiguous'],
  ['two headers that disagree', { key: ['a', 'b'] }, 'ambiguous'],
])('%s gets 400 and does not run', async (_, sent, fault) => {
  const { send, runs } = await guardedApp();
  expect(await send(sent)).toMatchObject({ status: 400, code: `idempotency_key_${fault}` });
  expect(runs).toEqual([]);
});

test.each([
  ['no key', { key: null }],
  ['a null key', inBody(null)],
  ['a method that is not listed', { method: 'GET', key: '' }],
])('a request with %s passes untouched', async (_, sent) => {
  const { send, registry } = await guardedApp();
  await send(sent);
  expect((await send(sent)).text).toBe('{"run":2}');
  expect((await registry.snapshot()).idempotency.entries).toBe(0);
});

test('required refuses a write with no key, and names the header', async () => {
  const { send } = await guardedApp({ required: true });
  const { code, text } = await send(inBody(null));
  expect(code).toBe('idempotency_key_missing');
  expect(JSON.parse(text).error.message).toContain('idempotency-key header');
  expect((await send({ key: null, method: 'GET' })).status).toBe(201);
});

test('header, bodyField and methods can be changed', async () => {
  const { send } = await guardedApp({ header: 'X-Once', bodyField: 'id', methods: ['get'] });
  await send({ method: 'GET', key: null, headers: { 'X-Once': 'a' }, body: {} });
  expect((await send({ method: 'GET', key: 'other', body: { id: 'a' } })).replayed).toBe(true);
});

test('bodyField: false leaves the field to the app', async () => {
  const { send } = await guardedApp({ bodyField: false });
  expect((await send(inBody(7))).status).toBe(201);
});

test('works with no options, and a request that passes two guards is served once', async () => {
  let runs = 0;
  const app = express()
    .use(idempotencyKey())
    .post('/', idempotencyKey(), (_req, res) => res.json(++runs));
  await request(app).post('/').set('Idempotency-Key', 'k').expect(200, '1');
  await request(app).post('/').set('Idempotency-Key', 'k').expect(200, '1');
  expect((await defaultRegistry.snapshot()).idempotency.entries).toBe(1);
});

test.each([
  [{ ttl: 5 }, /"ttl".*The options are .*ttlMs/],
  [{ methods: ['SEND'] }, /idempotencyKey: option "methods\[0\]": expected an HTTP method/],
  [{ key: () => 'k', header: 'X-Key' }, /"key" replaces "header"/],
  [{ waitMs: 2 ** 31 }, /option "waitMs"/],
])('refuses the options %j at start-up', (options, message) => {
  expect(() => idempotencyKey(options)).toThrow(message);
});

describe('readIdempotencyKey', () => {
  test('returns the key', () => {
    expect(readIdempotencyKey({ idempotencyKey: 'a' })).toBe('a');
    expect(readIdempotencyKey({ id: 'a' }, 'id')).toBe('a');
  });

  test.each([
    undefined,
    null,
    'text',
    {},
    { idempotencyKey: null },
    Object.create({ idempotencyKey: 'a' }),
  ])('finds none in %j', (body) => expect(readIdempotencyKey(body)).toBeUndefined());

  test.each(['', 7, ['a'], 'x'.repeat(256), '\ud800'])('throws on %j', (idempotencyKey) => {
    expect(() => readIdempotencyKey({ idempotencyKey })).toThrow(
      expect.objectContaining({ code: 'idempotency_key_invalid', status: 400 }),
    );
  });
});
