import { once } from 'node:events';
import { connect, createServer } from 'node:http2';
import { expect, test } from '@jest/globals';
import express from 'express';
import http2Express from 'http2-express';
import { z } from 'zod';
import { testRegistry } from '../support/registry.js';
import { bearer, login, setUp, verifyToken } from './support/router.js';
import { buildServer } from './support/servers.js';
import {
  notification,
  open,
  refusalOf,
  rpc,
  stateless,
  statelessRequest,
  toolCall,
} from './support/wire.js';

const MIB = 2 ** 20;
const roomOf = (maxRunningBytes) => testRegistry({ maxRunningBytes });
const FULL = [503, 'request_limit_reached'];

/** `fill` starts calls to `hold` until one is refused, and resolves to those that are running. */
async function setUpFilling(options) {
  const context = await setUp({ context: roomOf(44 * MIB), ...options });
  const { events } = context;
  async function fill(send) {
    const running = [];
    for (;;) {
      const response = send(running.length);
      const held = await new Promise((resolve) => {
        events.once('held', resolve);
        response.then(({ ok }) => ok || resolve(undefined)).catch(() => {});
      });
      if (!held) {
        events.removeAllListeners('held');
        // A large body may find no room while it is still being read.
        expect([FULL, [503, 'too_many_bodies']]).toContainEqual(await refusalOf(response));
        return running;
      }
      running.push({ ...held, response });
    }
  }
  return { ...context, fill };
}

async function finishAll(running) {
  for (const { finish } of running) finish('');
  await Promise.all(running.map(async ({ response }) => (await response).text()));
}

test.each([
  ['a principal', login('ann')],
  ['an address', {}],
])('the running stateless calls of %s are bounded, and leave room for others', async (_, own) => {
  const { url, fill } = await setUpFilling();
  const call = (tool, headers) => stateless(url, toolCall(tool, 'x'.repeat(1500)), { headers });
  const running = await fill(() => call('hold', own));
  expect(running.length).toBeGreaterThanOrEqual(256);
  expect(running.length).toBeLessThan(500);
  expect((await call('echo', login('bob'))).status).toBe(200);
  await finishAll(running);
  expect((await call('echo', own)).status).toBe(200);
});

test("the bodies of one principal's running calls are bounded, until they are answered", async () => {
  const { url, fill } = await setUpFilling();
  const session = await open(url, login('ann'));
  const text = 'x'.repeat(4e6);
  const running = await fill(() => session.send(toolCall('hold', text)));
  expect(running).toHaveLength(3);
  expect(await session.status()).toBe(200);
  expect(await (await open(url, login('bob'))).call('echo', text)).toHaveLength(4e6);
  await finishAll(running.splice(0, 1));
  expect(await session.call('echo', text)).toHaveLength(4e6);
  await finishAll(running);
});

test.each([
  ['the router', undefined],
  ['the app', (app, router) => app.use('/mcp', express.json({ limit: '1mb' }), router)],
])('a dense body that %s parses counts for its heap, and not for its bytes', async (_, mount) => {
  const { url, fill } = await setUpFilling({ mount });
  const session = await open(url, login('ann'));
  const input = { rows: Array.from({ length: 100_000 }, () => ({})) };
  const running = await fill(() =>
    session.send(rpc('tools/call', { name: 'hold', arguments: input })),
  );
  expect(running).toHaveLength(3);
  await finishAll(running);
});

test("the heaviest call and its caller's light ones do not shut each other out", async () => {
  const { url, next } = await setUpFilling();
  const session = await open(url, login('ann'));
  const input = { rows: Array.from({ length: 400_000 }, () => ({})) };
  const running = [];
  for (const call of [toolCall('hold'), rpc('tools/call', { name: 'hold', arguments: input }, 2)]) {
    const response = session.send(call);
    running.push({ ...(await next('held')), response });
  }
  expect(await session.call('echo', 'light')).toBe('light');
  expect((await open(url, login('ann'))).id).toBeTruthy();
  await finishAll(running);
});

test('stateless notifications are bounded too, since each builds a server', async () => {
  const before = () => new Promise((finish) => events.emit('held', { finish }));
  const { url, events, fill } = await setUpFilling({ before });
  const note = notification('notifications/message', { data: 'x'.repeat(4e6) });
  const running = await fill(() => stateless(url, note, { headers: login('ann') }));
  await finishAll(running);
  const responses = await Promise.all(running.map(({ response }) => response));
  expect(responses.map(({ status }) => status)).toEqual([202, 202, 202]);
});

test('both eras and all callers share one bound, and the heavy leave room for the light', async () => {
  const { url, fill } = await setUpFilling();
  const hold = toolCall('hold', 'x'.repeat(5e5));
  const held = [];
  for (let index = 0; index < 11; index += 1) {
    const headers = login(`user-${index}`);
    const session = await open(url, headers);
    held.push(
      await fill(() => (index % 2 ? stateless(url, hold, { headers }) : session.send(hold))),
    );
  }
  expect(held.map(({ length }) => length)).toEqual([23, 10, 1, 1, 1, 1, 1, 1, 1, 1, 0]);
  expect((await stateless(url, toolCall('echo'), { headers: login('light') })).status).toBe(200);
  await finishAll(held.flat());
});

test('any number of addresses leave room for a principal', async () => {
  const mount = (app, router) => app.set('trust proxy', true).use('/mcp', router);
  const { url, fill } = await setUpFilling({ mount });
  const text = 'x'.repeat(1e6);
  const running = await fill((index) =>
    stateless(url, toolCall('hold', text), { headers: { 'X-Forwarded-For': `192.0.2.${index}` } }),
  );
  expect(running).toHaveLength(15);
  expect(await (await open(url, login('ann'))).call('echo', text)).toBe(text);
  await finishAll(running);
});

test('the calls of many sessions are bounded together, and a cancel still gets through', async () => {
  const { url, fill } = await setUpFilling();
  const sessions = [await open(url), await open(url)];
  const text = 'x'.repeat(1e5);
  const hold = (index) => sessions[index % 2].send(toolCall('hold', text, undefined, index));
  const running = await fill(hold);
  expect(running.length).toBeLessThan(120);
  await sessions[0].send(notification('notifications/cancelled', { requestId: 0 }));
  expect(await sessions[1].call('echo', text)).toBe(text);
  await finishAll(running);
});

test('an HTTP/2 call whose client left while its server was built never runs', async () => {
  let closed;
  const { router, events, next } = await setUp({
    before: () => (events.emit('building'), closed),
  });
  const app = http2Express(express).use((_req, res, pass) => {
    closed = once(res, 'close');
    pass();
  });
  const server = createServer(app.use(router)).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const client = connect(`http://127.0.0.1:${server.address().port}`);
  const { headers, body } = statelessRequest(toolCall('hold'));
  const types = { 'content-type': 'application/json', accept: 'text/event-stream' };
  client.request({ ':method': 'POST', ...types, ...headers }).end(JSON.stringify(body));

  await next('building');
  client.destroy();
  const first = await Promise.race(['closed', 'held'].map((name) => next(name).then(() => name)));
  server.close();
  expect(first).toBe('closed');
});

test('a higher maxRunningBytes lets more run', async () => {
  const { url, fill } = await setUpFilling({ context: roomOf(88 * MIB) });
  const hold = toolCall('hold', 'x'.repeat(4e6));
  const running = await fill(() => stateless(url, hold, { headers: login('ann') }));
  expect(running).toHaveLength(6);
  await finishAll(running);
});

test('heavy calls cannot take the last of the room from light ones', async () => {
  const { url, fill } = await setUpFilling();
  const running = [];
  // Each call has a caller of its own, and each size takes what the one before has left.
  for (const length of [4e6, 1e6, 2e5, 7e4]) {
    const hold = toolCall('hold', 'x'.repeat(length));
    const headersOf = (index) => login(`user-${length}-${index}`);
    running.push(...(await fill((index) => stateless(url, hold, { headers: headersOf(index) }))));
  }
  const light = await fill(() => stateless(url, toolCall('hold'), { headers: login('light') }));
  expect(light.length).toBeGreaterThan(1);
  await finishAll([...running, ...light]);
});

test('a few callers who take all they can leave a light one room for calls side by side', async () => {
  const { url, fill } = await setUpFilling();
  const running = [];
  const fillAs = (name, text) =>
    fill(() => stateless(url, toolCall('hold', text), { headers: login(name) }));
  for (const name of ['a', 'b', 'c']) running.push(...(await fillAs(name, 'x'.repeat(5e5))));
  const light = await fillAs('light');
  expect(light.length).toBeGreaterThan(10);
  await finishAll([...running, ...light]);
});

test('paired users behind one address have a budget each, which their bearer shares', async () => {
  const { url, fill } = await setUpFilling({ verifyToken, pairing: true });
  const [ann, bob] = [await open(url), await open(url)];
  await ann.pair('ann');
  await bob.pair('bob');
  const text = 'x'.repeat(4e6);
  const running = await fill(() => ann.send(toolCall('hold', text)));
  expect((await bob.send(toolCall('whoami', text))).status).toBe(200);
  const direct = await open(url, bearer('ann'));
  expect(await refusalOf(direct.send(toolCall('whoami', text)))).toEqual(FULL);
  await finishAll(running);
});

test("requests to cancel a task are bounded, apart from their caller's other calls", async () => {
  const server = () => {
    const mcp = buildServer('v2', events);
    const params = z.looseObject({});
    mcp.server.setRequestHandler('tasks/cancel', { params }, async ({ taskId }) => {
      if (taskId === 'slow') await new Promise((finish) => events.emit('held', { finish }));
      return {};
    });
    return mcp;
  };
  const { url, events, fill } = await setUpFilling({ server });
  const session = await open(url);
  const padding = 'x'.repeat(6e4);
  const cancel = (taskId) => session.send(rpc('tasks/cancel', { taskId, padding }));
  const calls = await fill(() => session.send(toolCall('hold', padding)));
  expect((await cancel('quick')).status).toBe(200);
  const cancels = await fill(() => cancel('slow'));
  await finishAll([...calls, ...cancels]);
});
