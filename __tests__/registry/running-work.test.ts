import { once } from 'node:events';
import { connect } from 'node:net';
import { expect, test } from '@jest/globals';
import express from 'express';
import fc from 'fast-check';
import { eventStream, idempotencyKey, turnGuard } from 'sessionward';
import { Crowd } from '../../lib/registry/crowd.js';
import { headerBytesOf, RunningWork } from '../../lib/registry/running-work.js';
import { eventually } from '../idempotency/guarded-app.js';
import { dataOf, watchEvents } from '../support/events.js';
import { testLogin, testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';

/** Each write and turn begins its answer, and runs until `finish` is called. */
async function setUp() {
  const { registry, decisions, warnings } = testRegistry({ maxRunningBytes: 2 ** 20 });
  const running = [];
  const hold = (_req, res) => running.push(res) && res.write('begun');
  const streamOf = (id) => eventStream({ registry, id });
  const url = await serve(
    express()
      .set('trust proxy', true)
      .use(testLogin)
      .post('/write/:key', idempotencyKey({ registry, key: (req) => req.params.key }), hold)
      .post('/turn/:sessionId', turnGuard({ registry }), hold)
      .get('/:id', (req, res) => streamOf(req.params.id).serve(req, res)),
  );

  const responses = [];
  async function post(path, headers) {
    const response = await fetch(`${url}/${path}`, { method: 'POST', headers });
    responses.push(response);
    return response;
  }
  /** Sends requests until one is refused. */
  async function fill(send) {
    for (let count = 0; ; count += 1) {
      const response = await send(count);
      if (!response.ok) return { count, status: response.status, ...(await response.json()) };
    }
  }
  async function finish() {
    for (const res of running.splice(0)) res.end();
    await Promise.all(responses.splice(0).map((each) => each.bodyUsed || each.text()));
  }
  const watch = (id) => watchEvents(`${url}/${id}`);
  return { url, decisions, warnings, post, fill, finish, streamOf, watch };
}

const login = (name) => ({ 'X-Test-Login': name });
/** Each Node version's fetch sends headers of its own. */
const about = (count) => expect.closeTo(count, -0.5);

test.each([
  ['write', 'idempotency_store_full', 42],
  ['turn', 'turn_store_full', 21],
])("one user's running %ss get half of the room, and give it back", async (kind, code, count) => {
  const { post, fill, finish } = await setUp();
  const refusal = await fill((n) => post(`${kind}/${n}`, login('ann')));
  expect(refusal).toMatchObject({ count: about(count), status: 503, code });
  expect(refusal.detail).toContain('maxRunningBytes');
  expect((await post(`${kind}/0`, login('bob'))).status).toBe(200);

  await finish();
  expect((await post(`${kind}/${refusal.count}`, login('ann'))).status).toBe(200);
  expect((await fill((n) => post(`${kind}/b${n}`, login('ann')))).count).toEqual(about(count - 1));
});

test('large headers count too', async () => {
  const { post, fill } = await setUp();
  const headers = { ...login('ann'), Cookie: 'x'.repeat(12 * 1024) };
  expect((await fill((n) => post(`write/${n}`, headers))).count).toEqual(about(21));
});

test("duplicates that follow are bounded, and do not shut out their user's new work", async () => {
  const { post, fill } = await setUp();
  const refusal = await fill(() => post('write/same', login('ann')));
  expect(refusal).toMatchObject({ count: about(39), status: 409, code: 'idempotency_in_progress' });
  expect((await post('write/other', login('ann'))).status).toBe(200);
});

test('pipelined followers and viewers give their room back when their connection closes', async () => {
  const { url, decisions, post, streamOf } = await setUp();
  await post('write/same', login('ann'));
  const { host, port } = new URL(url);
  const head = `HTTP/1.1\r\nHost: ${host}\r\nX-Test-Login: ann\r\nContent-Length: 0\r\n\r\n`;
  const socket = connect(port, '127.0.0.1').resume();
  socket.write(`POST /write/same ${head}`.repeat(45) + `GET /a ${head}`.repeat(3));
  await eventually(() => decisions.length === 45 && streamOf('a').viewerCount === 3);
  expect((await post('write/same', login('ann'))).status).toBe(409);

  await once(socket.destroy(), 'close');
  await eventually(() => streamOf('a').viewerCount === 0);
  for (let count = 0; count < 30; count += 1) {
    expect((await post('write/same', login('ann'))).status).toBe(200);
  }
});

test("the largest bodies leave room for another caller's ordinary file", () => {
  const running = new RunningWork(44 * 2 ** 20);
  const fits = (name, bytes) => running.take('body', `principal:${name}`, bytes) !== undefined;
  const taken = [fits('a', 23e6), fits('b', 18e6), fits('c', 2e6), fits('d', 1e6)];
  expect(taken).toEqual([true, true, false, true]);
});

test('any number of addresses leave room for a user', async () => {
  const { post, fill } = await setUp();
  const { count } = await fill((n) => post(`write/${n}`, { 'X-Forwarded-For': `192.0.2.${n}` }));
  expect(count).toEqual(about(67));
  expect((await post('turn/a', login('ann'))).status).toBe(200);
});

test('viewers give way to running work, those of the most watched stream first', async () => {
  const { post, streamOf, watch, warnings } = await setUp();
  const quiet = await watch('quiet');
  const crowd = [];
  for (let count = 0; count < 90; count += 1) crowd.push(await watch('busy'));
  expect(streamOf('busy').viewerCount).toBe(90);

  for (const key of [1, 2, 3]) expect((await post(`write/${key}`, login('ann'))).status).toBe(200);
  expect(await crowd[0].take()).toEqual([]);
  expect(warnings).toEqual(['streams_closed']);
  for (const id of ['quiet', 'busy']) streamOf(id).send('line', id);
  expect(dataOf(await quiet.take(1))).toEqual(['quiet']);
  expect(dataOf(await crowd.at(-1).take(1))).toEqual(['busy']);
});

test('a viewer that has left holds no room', async () => {
  const { streamOf, watch } = await setUp();
  const first = await watch('first-and-heaviest');
  for (let count = 0; count < 100; count += 1) {
    const viewer = await watch(`brief-${count}`);
    streamOf(`brief-${count}`).end();
    await viewer.take();
  }
  streamOf('first-and-heaviest').send('line', 1);
  expect(dataOf(await first.take(1))).toEqual([1]);
});

test('a crowd gives up the oldest of whoever holds most, and of a principal last', () => {
  const owners = fc.constantFrom('a', 'b', 'principal:c', 'principal:d');
  const steps = fc.array(fc.tuple(fc.nat(20), owners, fc.nat(9)), { minLength: 1, maxLength: 60 });
  const property = fc.property(steps, (taken) => {
    const crowd = new Crowd();
    let held = [];
    for (const [item, owner, bytes] of taken) {
      held = held.filter((each) => each.item !== item);
      if (bytes === 0) crowd.delete(item);
      else crowd.add(item, owner, bytes);
      if (bytes > 0) held.push({ item, owner, bytes });
    }
    const sumOf = (some) => some.reduce((sum, { bytes }) => sum + bytes, 0);
    const heldBy = (owner) => held.filter((each) => each.owner === owner);
    const exposure = ({ owner }) => sumOf(heldBy(owner)) - (owner.length > 1 ? 1000 : 0);
    while (held.length > 0) {
      expect(crowd.bytes).toBe(sumOf(held));
      const item = crowd.evict();
      const evicted = held.find((each) => each.item === item);
      expect(exposure(evicted)).toBe(Math.max(...held.map(exposure)));
      expect(heldBy(evicted.owner)[0]).toBe(evicted);
      held = held.filter((each) => each !== evicted);
    }
  });
  fc.assert(property, { seed: 1, numRuns: 200 });
});

test('a head is weighed though a serverless adapter has put a number among its headers', () => {
  expect(headerBytesOf({ originalUrl: '/mcp', rawHeaders: ['content-length', 120] })).toBe(21);
});
