import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { expect, test } from '@jest/globals';
import { testRegistry } from '../support/registry.js';
import { buildServer } from './support/servers.js';
import { bearer, login, MINUTE, setUp, verifyToken } from './support/router.js';
import {
  eventsOf,
  HELLO,
  initialize,
  open,
  refusalOf,
  rpc,
  stateless,
  textOf,
  toolCall,
} from './support/wire.js';

const liveOf = (router, sessions) => sessions.map(({ id }) => router.hasLiveSession(id));

test('an allocation meets the bearer check, then the limiter, then the cap', async () => {
  const context = await setUp({ verifyToken, allocationsPerMinute: 1, maxSessions: 1 });
  const { url, built, clock, codes } = context;
  await open(url, bearer('ann'));
  const responses = [];
  for (const token of ['bad', 'bob', 'bob']) responses.push(await initialize(url, bearer(token)));

  expect(responses.map(({ status, headers }) => [status, headers.get('retry-after')])).toEqual([
    [401, null],
    [503, '5'],
    [429, '60'],
  ]);
  expect(codes('refuse')).toEqual([
    'invalid_token',
    'session_limit_reached',
    'too_many_allocations',
  ]);
  expect(built).toHaveLength(1);
  clock.advance(MINUTE);
  expect((await initialize(url, bearer('bob'))).status).toBe(503);
});

test("rebuilds count against their principal's allocations alone", async () => {
  const { url, clock } = await setUp({ allocationsPerMinute: 1, idleTtlMs: 5000 });
  const session = await open(url, login('ann'));
  clock.advance(5000);
  expect(await refusalOf(session.send(rpc('ping')))).toEqual([429, 'too_many_allocations']);
  await open(url, login('bob'));
  clock.advance(MINUTE);
  expect(await session.status()).toBe(200);
});

test('a burst never holds more than maxSessions, reserved slots included', async () => {
  let release;
  const gate = new Promise((resolve) => (release = resolve));
  const { url, router, built, registry } = await setUp({ maxSessions: 3, before: () => gate });
  let refused = 0;
  const settled = new Promise((resolve) =>
    registry.on('decision', () => ++refused === 7 && resolve()),
  );
  const burst = Array.from({ length: 10 }, () => initialize(url));
  await settled;
  expect([router.liveSessionCount(), built.length]).toEqual([3, 3]);
  release();
  expect((await Promise.all(burst)).filter(({ ok }) => ok)).toHaveLength(3);
});

test('a factory that throws frees its slot, and keeps its error from the client', async () => {
  const before = () => Promise.reject(new Error('database password'));
  const { url, router, built, warnings } = await setUp({ before });
  const response = await initialize(url);
  expect(await response.clone().text()).not.toContain('password');
  expect(await refusalOf(response)).toEqual([500, 'server_failed']);
  expect(router.liveSessionCount()).toBe(0);
  expect(built[0].closed).toEqual(['failed']);
  expect(warnings).toEqual(['server_failed']);
});

test('a factory that returns one server twice harms only the second session', async () => {
  const shared = buildServer('v1');
  const { url } = await setUp({ server: () => shared });
  const first = await open(url);
  expect(await refusalOf(initialize(url))).toEqual([500, 'server_failed']);
  expect(await first.call('echo', 'still mine')).toBe('still mine');
});

test("at its own limit, a principal's least recently used session gives way", async () => {
  const { url, router, decisions } = await setUp({ maxSessionsPerIdentity: 2 });
  const sessions = [];
  for (const user of ['bob', 'ann', 'ann']) sessions.push(await open(url, login(user)));
  await sessions[1].status();
  sessions.push(await open(url, login('ann')));

  expect(liveOf(router, sessions)).toEqual([true, true, false, true]);
  const mcpSession = sessions[2].id.slice(0, 8);
  expect(decisions).toMatchObject([
    { action: 'evict', code: 'identity_limit_reached', principal: 'ann', mcpSession },
  ]);
});

test.each([
  ['no authentication', {}, {}],
  ['a shared key', { verifyToken, pairing: true }, bearer('team')],
])('only maxSessions binds callers with %s', async (_, options, headers) => {
  const limits = { maxSessions: 4, maxSessionsPerIdentity: 1, maxUnauthenticatedSessions: 1 };
  const { url, router } = await setUp({ ...limits, ...options });
  const sessions = [];
  for (let count = 0; count < 5; count += 1) sessions.push(await open(url, headers));
  expect(liveOf(router, sessions)).toEqual([false, true, true, true, true]);
});

test('at maxSessions a session with no principal gives way, then an idle one to a principal', async () => {
  const { url, router, clock } = await setUp({ maxSessions: 2 });
  const sessions = [await open(url, login('ann')), await open(url), await open(url, login('bob'))];
  expect(liveOf(router, sessions)).toEqual([true, false, true]);

  clock.advance(2 * MINUTE - 1);
  expect((await initialize(url, login('cy'))).status).toBe(503);
  clock.advance(1);
  expect((await initialize(url)).status).toBe(503);
  sessions.push(await open(url, login('cy')));
  expect(liveOf(router, sessions)).toEqual([false, false, true, true]);
});

test('a session with a call running is neither evicted nor idle', async () => {
  const { url, router, clock, next } = await setUp({ maxSessions: 1 });
  const session = await open(url);
  const answer = session.call('hold');
  const held = await next('held');
  clock.advance(60 * MINUTE);
  expect((await initialize(url, login('ann'))).status).toBe(503);
  held.finish('done');
  expect(await answer).toBe('done');
  clock.advance(MINUTE);
  expect(router.hasLiveSession(session.id)).toBe(true);
});

test('a GET stream pins nothing, and stays open while its session sleeps', async () => {
  const { url, router, built } = await setUp({ maxSessions: 1 });
  const session = await open(url);
  const stream = await session.listen();
  await open(url);
  expect(router.hasLiveSession(session.id)).toBe(false);

  await router.notify.toolsChanged();
  expect((await stream.next()).method).toBe('notifications/tools/list_changed');
  await session.status();
  await built[2].server.sendLoggingMessage({ level: 'error', data: 'awake' });
  expect((await stream.next()).params.data).toBe('awake');
});

test("sleeping sessions' streams are capped, oldest closed first", async () => {
  const context = testRegistry({ maxRunningBytes: 2 ** 20 });
  const { url, router } = await setUp({ context, maxSessions: 1 });
  const streams = [];
  for (let count = 0; count < 85; count += 1) streams.push(await (await open(url)).listen());
  await router.notify.toolsChanged();
  expect(await streams[0].next()).toBeUndefined();
  expect(await streams[20].next()).toBeDefined();
});

test('an idle session is closed with no request to prompt it', async () => {
  const { url, clock, next, codes } = await setUp({ idleTtlMs: 20 });
  await open(url);
  clock.advance(20);
  expect(await next('closed')).toBe('idle');
  expect(codes('evict')).toEqual(['idle']);
});

test('a session with a subscription and an open GET is not idle', async () => {
  const { url, router, clock } = await setUp();
  const sessions = [await open(url), await open(url), await open(url)];
  for (const session of sessions.slice(0, 2)) await session.listen();
  for (const session of sessions.slice(1))
    await session.ask('resources/subscribe', { uri: 'a://b' });
  clock.advance(30 * MINUTE);
  expect(liveOf(router, sessions)).toEqual([false, true, false]);
});

test('onClose runs once, with the reason, on every path', async () => {
  const { url, built, clock, registry, router } = await setUp({ maxSessionsPerIdentity: 1 });
  await (await open(url)).delete();
  await open(url, { ...login('ann'), 'X-Session-Id': 's' });
  await registry.endSession({ principal: 'ann', session: 's' });
  await open(url);
  await built[2].server.close();
  await open(url, login('bob'));
  await open(url, login('bob'));
  clock.advance(30 * MINUTE);
  await open(url);
  await registry.close();

  const reasons = ['deleted', 'ended', 'closed', 'evicted', 'idle', 'shutdown'];
  expect(built.map(({ closed }) => closed)).toEqual(reasons.map((reason) => [reason]));
  expect(router.liveSessionCount()).toBe(0);
  expect(await refusalOf(initialize(url))).toEqual([503, 'shutting_down']);
});

test('at its time limit, registry.close fails running calls, ends streams and awaits every callback', async () => {
  const done = [];
  const before = ({ onClose }) => {
    onClose(() => Promise.reject(new Error('no')));
    onClose(() => new Promise(setImmediate).then(() => done.push('slow')));
  };
  const { url, registry, next, warnings } = await setUp({ before });
  const session = await open(url);
  const stream = await session.listen();
  const response = session.at(url, { Accept: 'text/event-stream' }).send(toolCall('hold'));
  const { signal } = await next('held');

  await registry.close({ timeoutMs: 10 });
  expect([done, signal.aborted]).toEqual([['slow'], true]);
  expect(warnings).toEqual(['close_timed_out', 'close_failed']);
  expect(await stream.rest()).toEqual([]);
  expect(await eventsOf(await response).rest()).toMatchObject([{ id: 1, error: {} }]);
});

test('the snapshot counts sessions, and reset empties them', async () => {
  const { url, registry, router } = await setUp({ maxSessions: 1 });
  const sessions = [await open(url), await open(url)];
  expect((await registry.snapshot()).mcp).toMatchObject({ entries: 2, live: 1 });
  expect(await router.retainedTombstoneCount()).toBe(1);
  await registry.reset();
  expect((await registry.snapshot()).mcp).toEqual({ entries: 0, bytes: 0, live: 0 });
  for (const session of sessions) expect(await session.status()).toBe(404);
  expect(await (await open(url)).status()).toBe(200);
});

test('a server keeps no more of the handshake than the record does', async () => {
  const { url, built } = await setUp();
  const icons = [{ src: `data:image/png;base64,${'A'.repeat(100_000)}` }];
  await open(url, {}, { ...HELLO, clientInfo: { ...HELLO.clientInfo, icons } });
  expect(built[0].server.server.getClientVersion()).toEqual(HELLO.clientInfo);
});

test('neither a live session nor a pooled server keeps the request that built it', async () => {
  const requests = [];
  function server({ req }) {
    requests.push(new WeakRef(req));
    return buildServer('v2');
  }
  const { url } = await setUp({ server, reusable: true });
  const headers = { Connection: 'close' };
  const session = await open(url, headers);
  await textOf(stateless(url, toolCall('echo'), { headers }));
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc');
  let kept = requests;
  // A connection takes a moment to close, and holds its last request until then.
  for (let tries = 0; tries < 20 && kept.length > 0; tries += 1) {
    await session.status();
    collect();
    kept = kept.filter((request) => request.deref());
  }
  expect([requests.length, kept.length]).toEqual([2, 0]);
});

test('a listen stream does not keep the server that opened it', async () => {
  let kept;
  const server = () => (kept = new WeakRef(buildServer('v2'))).deref();
  const { url } = await setUp({ server });
  const listen = rpc('subscriptions/listen', { notifications: { toolsListChanged: true } });
  const stream = eventsOf(await stateless(url, listen));
  await stream.next();
  setFlagsFromString('--expose-gc');
  runInNewContext('gc')();
  expect(kept.deref()).toBeUndefined();
  await stream.drop();
});

test('records with large handshakes are bounded in bytes', async () => {
  const { url, registry } = await setUp({ maxResurrectableSessions: 300, reusable: true });
  const hello = { ...HELLO, capabilities: { experimental: { a: { b: 'x'.repeat(3900) } } } };
  for (let count = 0; count < 300; count += 1) await initialize(url, {}, hello);
  expect((await registry.snapshot()).mcp.bytes).toBeLessThanOrEqual(2 ** 20);
});
