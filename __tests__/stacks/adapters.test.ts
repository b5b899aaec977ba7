import { once } from 'node:events';
import { connect, constants, createServer } from 'node:http2';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { afterEach, describe, expect, test } from '@jest/globals';
import express from 'express';
import http2Express from 'http2-express';
import multer from 'multer';
import serverless from 'serverless-http';
import { eventStream, idempotencyKey, turnGuard } from 'sessionward';
import { eventually } from '../idempotency/guarded-app.js';
import { testRegistry } from '../support/registry.js';

const JSON_TYPE = { 'content-type': 'application/json' };
const KEYED = { 'idempotency-key': 'k' };

describe('under serverless-http', () => {
  function lambda(...handlers) {
    const guard = idempotencyKey({ registry: testRegistry().registry });
    const handle = serverless(express().post('/', guard, ...handlers));
    const requestContext = { identity: { sourceIp: '127.0.0.1' } };
    return (headers, body) =>
      handle({ httpMethod: 'POST', path: '/', headers, body, requestContext }, {});
  }
  const replayOf = (body) => ({ body, headers: { 'idempotent-replayed': 'true' } });

  test.each([10, 2e6])('another upload of %i bytes gets 422', async (size) => {
    const post = lambda(multer().any(), (req, res) => res.json(req.files[0].size));
    const headers = { ...KEYED, 'content-type': 'multipart/form-data; boundary=b' };
    const part = 'Content-Disposition: form-data; name="f"; filename="f"';
    const upload = (letter) =>
      post(headers, `--b\r\n${part}\r\n\r\n${letter.repeat(size)}\r\n--b--`);
    expect((await upload('a')).body).toBe(String(size));
    expect(await upload('a')).toMatchObject(replayOf(String(size)));
    expect((await upload('b')).statusCode).toBe(422);
  });

  test.each([
    ['header', KEYED],
    ['body', {}],
  ])('other JSON under a key in the %s gets 422', async (_, headers) => {
    const post = lambda(express.json(), (req, res) => res.write(`${req.body.amount}`) | res.end());
    const pay = (amount) =>
      post({ ...JSON_TYPE, ...headers }, JSON.stringify({ amount, idempotencyKey: 'k' }));
    expect((await pay(1)).body).toBe('1');
    expect(await pay(1)).toMatchObject(replayOf('1'));
    expect((await pay(999)).statusCode).toBe(422);
  });
});

test('under serverless-http, the same words after a delivered turn are a new prompt', async () => {
  let runs = 0;
  const turns = turnGuard({ registry: testRegistry().registry, session: () => 's' });
  const handle = serverless(express().post('/', turns, (_req, res) => res.json(++runs)));
  const requestContext = { identity: { sourceIp: '127.0.0.1' } };
  const post = () => handle({ httpMethod: 'POST', path: '/', headers: {}, requestContext }, {});
  expect([(await post()).body, (await post()).body]).toEqual(['1', '2']);
});

describe('under HTTP/2', () => {
  const cleanups = [];
  afterEach(() => cleanups.splice(0).forEach((cleanup) => cleanup()));

  /** With no `handler`, each response is left to the test. */
  async function serve({ before = [], handler, guard = idempotencyKey } = {}) {
    const { registry, warnings } = testRegistry();
    const runs = [];
    const app = http2Express(express).set('env', 'test');
    app.post('/', ...before, guard({ registry }), (req, res, next) => {
      runs.push({ req, res, next });
      return handler?.(req, res);
    });
    const server = createServer(app).listen(0, '127.0.0.1');
    await once(server, 'listening');
    cleanups.push(() => server.close());

    function begin(body = '', headers = { 'content-length': 0 }) {
      const session = connect(`http://127.0.0.1:${server.address().port}`);
      cleanups.push(() => session.destroy());
      const stream = session.request({ ':method': 'POST', ...KEYED, ...headers }).end(body);
      const done = once(stream, 'response').then(async ([head]) => ({
        status: head[':status'],
        replayed: head['idempotent-replayed'] === 'true',
        retry: head['x-should-retry'],
        text: await text(stream),
      }));
      done.catch(() => {});
      return { session, stream, done };
    }
    const run = () => eventually(() => runs.length > 0).then(() => runs[0]);
    return { begin, send: (...sent) => begin(...sent).done, run, warnings, registry };
  }

  test('a refusal has its status and headers', async () => {
    const handler = (req, res) => res.json(req.body);
    const { send, warnings } = await serve({ before: [express.json()], handler });
    const headers = { ...JSON_TYPE, 'content-length': 3, 'idempotency-key': 'a,b' };
    await send('[1]', headers);
    expect(await send('[1]', headers)).toMatchObject({ text: '[1]', replayed: true });
    expect(await send('[2]', headers)).toMatchObject({ status: 422, retry: 'false' });
    expect(warnings).toEqual([]);
  });

  test.each([
    ['JSON', JSON_TYPE],
    ['bytes', {}],
  ])('%s with no content-length is told from other content', async (_, headers) => {
    const { send } = await serve({ handler: async (req, res) => res.send(await text(req)) });
    expect((await send('[1]', headers)).text).toBe('[1]');
    expect((await send('[1]', headers)).replayed).toBe(true);
    expect((await send('[2]', headers)).status).toBe(422);
  });

  test.each([
    ['cancels its stream', ({ stream }) => stream.close(constants.NGHTTP2_CANCEL)],
    ['drops its connection', ({ session }) => session.destroy()],
  ])('the handler runs to its end when its client %s', async (_, leave) => {
    const { begin, send, run } = await serve();
    const first = begin();
    const { req, res } = await run();
    res.write('one;');
    await once(first.stream, 'response');
    const events = [];
    for (const event of ['finish', 'close']) res.on(event, () => events.push(event));
    leave(first);
    await eventually(() => req.stream.destroyed);
    const follower = send();
    await pipeline(Readable.from(['two;', 'three']), res);
    expect(await follower).toMatchObject({ text: 'one;two;three', replayed: true });
    expect(events).toEqual(['finish', 'close']);
  });

  test('an event stream that begins after its client has gone is stored whole', async () => {
    const { begin, send, run } = await serve();
    const first = begin();
    const { req, res } = await run();
    first.session.destroy();
    await eventually(() => req.stream.destroyed);
    const events = eventStream();
    events.serve(req, res);
    events.send('output', 'paid for');
    events.end();
    expect(await send()).toMatchObject({
      text: expect.stringContaining('paid for'),
      replayed: true,
    });
  });

  test.each([
    ['before its headers', () => {}, { status: 409, retry: 'false' }],
    ['in its answer', (res) => res.write('one;'), { status: 200, text: 'one;' }],
  ])('a turn is stopped %s', async (_, answer, expected) => {
    const guard = (options) => turnGuard({ ...options, session: () => 's' });
    const { begin, run, registry } = await serve({ guard });
    const first = begin();
    const { req, res, next } = await run();
    answer(res);
    const closed = once(res, 'close').then(() => next(req.turn.signal.reason));
    await registry.endSession({ session: 's' });
    await closed;
    expect(await first.done).toMatchObject(expected);
  });

  test('a turn outlives its stream, and is joined', async () => {
    const guard = (options) => turnGuard({ ...options, session: () => 's' });
    const { begin, send, run } = await serve({ guard });
    const first = begin();
    const { req, res } = await run();
    first.stream.close(constants.NGHTTP2_CANCEL);
    await eventually(() => req.stream.destroyed);
    await Promise.all([once(res, 'close'), res.end('missed')]);
    expect((await send()).text).toBe('missed');
  });

  test('a follower of an answer that breaks gets an error, and not its end', async () => {
    const { begin, send, run } = await serve();
    begin();
    const { res, next } = await run();
    res.write('one;');
    const follower = begin();
    await once(follower.stream, 'response');
    next(new Error('failed'));
    await expect(follower.done).rejects.toThrow('NGHTTP2_INTERNAL_ERROR');
    expect((await send()).status).toBe(409);
  });
});
