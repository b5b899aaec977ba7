import { createHash, randomBytes } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { gzipSync } from 'node:zlib';
import { afterAll, describe, expect, test } from '@jest/globals';
import express from 'express';
import multer from 'multer';
import { remoteStore } from '../support/remote-store.js';
import { disconnect, eventually, guardedApp } from './guarded-app.js';

const folder = mkdtempSync(join(tmpdir(), 'sessionward-uploads-'));
afterAll(() => rmSync(folder, { recursive: true }));

const json = () => express.json({ limit: '10mb' });
const later = (_req, _res, next) => setImmediate(() => next());
const typed = (type, body, headers) => ({ body, headers: { 'Content-Type': type, ...headers } });
const binary = (body) => typed('application/octet-stream', body);
const gzipped = (text) => typed('application/json', gzipSync(text), { 'Content-Encoding': 'gzip' });
const sha = (bytes) => createHash('sha256').update(bytes).digest('hex');
const echo = (req, res) => res.json(req.body);

async function digestBody(req, res) {
  const chunks = [];
  for await (const chunk of req) chunks.push(chunk);
  res.send(sha(Buffer.concat(chunks)));
}

/** As fetch sends it, with a new boundary each time. */
async function form(content, fields = { title: 'report' }, name = 'a.bin', after = {}) {
  const data = new FormData();
  for (const [field, value] of Object.entries(fields)) data.set(field, value);
  data.set('file', new Blob([content]), name);
  for (const [field, value] of Object.entries(after)) data.set(field, value);
  const encoded = new Response(data);
  return typed(encoded.headers.get('content-type'), Buffer.from(await encoded.arrayBuffer()));
}

describe.each([
  ['after the parser', { before: [json()] }],
  ['before the parser', { before: [], after: [json()] }],
  ['before the parser, once the body has arrived', { before: [later], after: [later, json()] }],
  [
    'after a parser that keeps the bytes',
    { before: [express.raw({ type: '*/*', limit: '10mb' })] },
  ],
])('mounted %s', (_, mounting) => {
  const clean = '{"a":"привет 世界","b":[1,{"c":2,"d":null}]}';

  test.each([
    ['another key order', { body: '{"b":[1,{"d":null,"c":2}],"a":"привет 世界"}' }],
    [
      'CRLF and indents',
      { body: JSON.stringify(JSON.parse(clean), null, 2).replaceAll('\n', '\r\n') },
    ],
    ['a byte-order mark', { body: `\ufeff${clean}` }],
    ['escapes', { body: clean.replace('世', '\\u4e16') }],
    ['a null key field', { body: clean.replace('{', '{"idempotencyKey":null,') }],
    ['compression', gzipped(clean)],
    ['a charset', typed('Application/JSON; charset=UTF-8', clean)],
    ['UTF-16', typed('application/json; charset=utf-16le', Buffer.from(clean, 'utf16le'))],
  ])('JSON with %s is the same write', async (_, sent) => {
    const { send } = await guardedApp(mounting);
    await send({ body: clean });
    expect((await send(sent)).replayed).toBe(true);
  });

  test.each([100, 200_000, 3_000_000])('a body of %i bytes is told from another', async (size) => {
    const handler = (req, res) => res.send(sha(req.body.text ?? JSON.parse(req.body).text));
    const { send } = await guardedApp({ ...mounting, handler });
    const text = 'x'.repeat(size);
    expect((await send({ body: { text } })).text).toBe(sha(text));
    expect((await send({ body: { text } })).replayed).toBe(true);
    expect((await send({ body: { text: `${text.slice(1)}y` } })).status).toBe(422);
  });

  test('a key in the body that disagrees with the header is refused', async () => {
    const { send } = await guardedApp(mounting);
    expect((await send({ body: { idempotencyKey: 'b' } })).code).toBe('idempotency_key_ambiguous');
  });
});

describe('a body that is not parsed yet', () => {
  const unparsed = (options) => guardedApp({ before: [], ...options });

  test.each([
    ['at once', []],
    ['after async middleware', [later]],
  ])('reaches the handler whole, %s, and never gets the replay of another', async (_, before) => {
    const { send } = await guardedApp({ before, handler: digestBody });
    const body = randomBytes(5e6);
    expect((await send(binary(body))).text).toBe(sha(body));
    expect(await send(binary(body))).toMatchObject({ text: sha(body), replayed: true });
    body[0] ^= 1;
    expect((await send(binary(body))).status).toBe(422);
  });

  test('is compared even if the handler answers without reading it', async () => {
    const { send } = await unparsed();
    const body = randomBytes(5e6);
    expect((await send(binary(body))).status).toBe(201);
    expect((await send(binary(body))).replayed).toBe(true);
    body[5e6 - 1] ^= 1;
    expect((await send(binary(body))).status).toBe(422);
  });

  test('does not hold the answer back past waitMs, nor let it run again', async () => {
    const { begin, send } = await unparsed({ waitMs: 10 });
    const stalled = begin(binary(null));
    stalled.req.write('half');
    expect((await stalled.done).status).toBe(201);
    expect((await send(binary('half'))).code).toBe('idempotency_not_replayable');
  });

  test('reaches a duplicate whole when it takes over', async () => {
    const { send, run, arrived } = await unparsed({ handler: null });
    const body = randomBytes(1e6);
    const answers = [send(binary(body)), send(binary(body))];
    await arrived(2);
    const failed = await run(1);
    failed.req.resume().on('end', () => failed.res.sendStatus(500));
    const { req, res } = await run(2);
    await digestBody(req, res);
    expect((await Promise.all(answers)).map(({ text }) => text)).toContain(sha(body));
  });

  test('frees its key when the upload is cut and the parser fails', async () => {
    const { begin, send, arrived, registry } = await unparsed({ after: [express.raw()] });
    const cut = begin(binary(null));
    cut.req.write('half');
    await disconnect(cut, await arrived(1));
    await eventually(async () => (await registry.snapshot()).idempotency.entries === 0);
    expect(await send(binary('whole'))).toMatchObject({ status: 201, replayed: false });
  });

  test('never reaches the handler if its client goes while we look at it', async () => {
    const { begin, send, arrived } = await unparsed({ after: [json()] });
    const cut = begin({ key: null, body: null });
    cut.req.write('{"half":');
    await disconnect(cut, await arrived(1));
    expect((await send()).text).toBe('{"run":1}');
  });

  test('is told from one that differs in an integer that JSON.parse would round', async () => {
    const { send } = await unparsed();
    await send({ body: '{"id":9007199254740992}' });
    expect((await send({ body: '{"id":9007199254740993}' })).status).toBe(422);
  });

  test('may be dropped half-way by a handler whose client then goes', async () => {
    const { begin, send, run } = await unparsed({ handler: null, waitMs: 1 });
    const cut = begin(binary(null));
    cut.req.write('half');
    const { req, res } = await run(1);
    const chunks = req[Symbol.asyncIterator]();
    await chunks.next();
    await chunks.return();
    await disconnect(cut, res);
    expect((await send(binary('whole'))).code).toBe('idempotency_in_progress');
  });

  test.each([
    ['a form', { 'Content-Type': 'application/x-www-form-urlencoded' }],
    ['an upload', { 'Content-Type': 'multipart/form-data; boundary=b' }],
    ['large JSON', { 'Content-Length': 2e6 }],
  ])('with no key, %s reaches the handler before it has arrived', async (_, headers) => {
    const { begin } = await unparsed();
    const slow = begin({ key: null, body: null, headers });
    slow.req.write('{');
    expect((await slow.done).status).toBe(201);
  });

  const READERS = {
    events: (req) =>
      new Promise((resolve) => {
        const chunks = [];
        req.on('data', (chunk) => chunks.push(chunk));
        req.on('end', () => resolve(Buffer.concat(chunks)));
      }),
    'a pipe': (req) => buffer(req.pipe(new PassThrough())),
    'a fetch body': async (req) => Buffer.from(await new Response(req).arrayBuffer()),
  };
  describe.each(Object.entries(READERS))('that the handler reads late, through %s', (_, read) => {
    test.each([0, 10, 200_000, 3e6])('arrives whole at %i bytes, with no length', async (size) => {
      const handler = (req, res) => nextTurn().then(async () => res.send(sha(await read(req))));
      const { begin } = await unparsed({ handler });
      const body = randomBytes(size);
      for (const replayed of [false, true]) {
        const client = begin({ body: null, headers: { 'Transfer-Encoding': 'chunked' } });
        client.req.end(body);
        expect(await client.done).toMatchObject({ text: sha(body), replayed });
      }
    });
  });

  test('reaches the handler whole though earlier middleware has set it flowing', async () => {
    const meter = (req, _res, next) => req.on('data', () => {}) && next();
    const { store } = remoteStore();
    const { send } = await guardedApp({ before: [meter], after: [json()], handler: echo, store });
    expect((await send({ body: [1] })).text).toBe('[1]');
    expect((await send({ body: [1] })).replayed).toBe(true);
    expect((await send({ body: [2] })).status).toBe(422);
  });

  test('that is small lets a duplicate follow a handler that never reads it', async () => {
    const { begin } = await unparsed({ handler: (_req, res) => res.write('one;') });
    await begin(binary('small')).until('one;');
    expect((await begin(binary('small')).response).headers['idempotent-replayed']).toBe('true');
  });

  test('may be compressed', async () => {
    const { send } = await unparsed({ after: [json()], handler: echo });
    expect((await send(gzipped('[1]'))).text).toBe('[1]');
    expect((await send(gzipped('[1]'))).replayed).toBe(true);
    expect((await send(gzipped('[2]'))).status).toBe(422);
  });

  test('with no key, leaves the connection usable when nobody reads it', async () => {
    const { begin, arrived } = await unparsed();
    const headers = { Connection: 'keep-alive' };
    begin({ key: null, body: ['x'.repeat(5e6)], headers });
    const { req } = await arrived(1);
    await eventually(() => req.readableEnded || req.destroyed);
    expect(req.readableFlowing).toBe(true);
  });
});

describe.each([
  ['before multer', { before: [], after: [multer().single('file')] }],
  ['after multer, in memory', { before: [multer().single('file')] }],
  ['after multer, on disk', { before: [multer({ dest: folder }).fields([{ name: 'file' }])] }],
])('an upload, with the guard %s', (_, mounting) => {
  test('is the same write under a new boundary, and another with other content', async () => {
    const handler = (req, res) => res.json((req.file ?? req.files.file[0]).size);
    const { send } = await guardedApp({ ...mounting, handler });
    const content = randomBytes(2e6);
    const [first, retry] = [await form(content), await form(content)];
    expect(retry.headers).not.toEqual(first.headers);
    expect((await send(first)).text).toBe('2000000');
    expect((await send(retry)).replayed).toBe(true);

    expect((await send(await form(content, { title: 'other' }))).status).toBe(422);
    expect((await send(await form(content, undefined, 'b.bin'))).status).toBe(422);
    content[1e6] ^= 1;
    expect((await send(await form(content))).status).toBe(422);
  });
});

test('a multipart body is the same write wherever its chunks are cut', async () => {
  const { begin, send } = await guardedApp({ before: [] });
  await send(await form('content'));
  const { body, headers } = await form('content');
  const retry = begin({ headers, body: null });
  for (const byte of body) retry.req.write(Buffer.of(byte));
  retry.req.end();
  expect((await retry.done).replayed).toBe(true);
});

test('a key in a form field counts after multer', async () => {
  const { send } = await guardedApp({ before: [multer().any()] });
  const upload = async (content) =>
    send({ ...(await form(content, { idempotencyKey: 'a' })), key: null });
  await upload('one');
  expect((await upload('one')).replayed).toBe(true);
  expect((await upload('two')).status).toBe(422);
});

describe('a body key that the mounting order hides', () => {
  const parsers = [json(), express.urlencoded({ extended: false }), multer().any()];
  const large = 'x'.repeat(2e6);
  const early = () => guardedApp({ before: [], after: parsers, handler: echo });

  test.each([
    ['JSON', { body: { idempotencyKey: 'a' } }],
    ['compressed JSON', gzipped('{"idempotencyKey":"a"}')],
  ])('is used all the same in %s', async (_, sent) => {
    const { send, runs, warnings } = await early();
    expect((await send({ ...sent, key: null })).text).toBe('{"idempotencyKey":"a"}');
    expect((await send({ ...sent, key: null })).replayed).toBe(true);
    expect([runs.length, warnings]).toEqual([1, []]);
  });

  test.each([
    ['a form', () => typed('application/x-www-form-urlencoded', 'n=1&idempotencyKey=a')],
    ['an upload', () => form(randomBytes(2e6), { idempotencyKey: 'a' })],
    ['large JSON', () => ({ body: { idempotencyKey: 'a', large } })],
    ['JSON that inflates', () => gzipped(JSON.stringify({ large, idempotencyKey: 'a' }))],
  ])('in %s gets a warning, and the handler gets its body', async (_, make) => {
    const { send, warnings } = await early();
    const { text } = await send({ ...(await make()), key: null });
    expect(JSON.parse(text).idempotencyKey).toBe('a');
    await eventually(() => warnings.length > 0);
    expect(warnings).toEqual(['idempotency_key_hidden']);
  });

  test.each([0, 2e6])(
    'is not mistaken for a nested, quoted or null field, beside %i bytes',
    async (size) => {
      const { send, warnings } = await early();
      const body = {
        text: `${'x'.repeat(size)}\\",{"idempotencyKey":"a"`,
        idempotencyKey: null,
        inner: { first: [], idempotencyKey: 'a' },
        name: 'idempotencyKey',
        idempotencyKeys: 1,
      };
      expect((await send({ key: null, body })).text).toBe(JSON.stringify(body));
      expect(warnings).toEqual([]);
    },
  );
});

const swallow = (req, _res, next) => req.resume().on('end', next);
const elsewhere = { _handleFile: (_req, file, done) => file.stream.resume().on('end', done) };

test.each([
  ['a reader of its own', [json(), swallow], () => binary('bytes')],
  ['a multipart reader of its own', [json(), swallow], () => form('bytes')],
  ['a storage engine', [multer({ storage: elsewhere }).any()], () => form('bytes')],
])('a body that %s has taken is refused with the fix', async (_, before, make) => {
  const { send, runs, warnings } = await guardedApp({ before });
  expect((await send(await make())).code).toBe('idempotency_body_consumed');
  expect([runs, warnings]).toEqual([[], ['idempotency_body_consumed']]);
  expect((await send({ ...(await make()), key: null })).status).toBe(201);
});

test('an empty object that a lenient parser has read is not taken for a lost body', async () => {
  const { send } = await guardedApp({ before: [express.json({ type: '*/*' })] });
  expect((await send(typed('text/plain', '{}'))).status).toBe(201);
});
