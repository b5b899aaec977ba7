import { once } from 'node:events';
import { describe, expect, test } from '@jest/globals';
import { login, setUp } from './support/router.js';
import { buildServer } from './support/servers.js';
import { eventsOf, open, refusalOf, rpc, stateless, textOf, toolCall } from './support/wire.js';

const listen = async (url, notifications) => {
  const stream = eventsOf(await stateless(url, rpc('subscriptions/listen', { notifications })));
  expect((await stream.next()).method).toBe('notifications/subscriptions/acknowledged');
  return stream;
};

describe.each([false, true])('reusable: %s', (reusable) => {
  test('streams progress, with no event id to resume from', async () => {
    const { url, next } = await setUp({ reusable });
    const response = stateless(url, toolCall('hold', '', { progressToken: 7 }, 'mine'));
    const { notify, finish } = await next('held');
    await notify({ method: 'notifications/progress', params: { progressToken: 7, progress: 1 } });
    const stream = eventsOf(await response);
    expect((await stream.next()).params.progress).toBe(1);
    finish('done');
    expect(await stream.rest()).toMatchObject([{ id: 'mine', result: { resultType: 'complete' } }]);
    expect(stream.lastEventId).toBeFalsy();
  });

  test('a call that runs long becomes a stream', async () => {
    const { url, next } = await setUp({ reusable });
    const held = next('held');
    const response = await stateless(url, toolCall('hold'));
    (await held).finish('late');
    expect(await eventsOf(response).rest()).toMatchObject([
      { result: { content: [{ text: 'late' }] } },
    ]);
  });

  test('a dropped connection cancels the call and closes its server', async () => {
    const { url, next } = await setUp({ reusable });
    const abort = new AbortController();
    const response = stateless(url, toolCall('hold'), { signal: abort.signal });
    const { signal } = await next('held');
    const ended = Promise.all([once(signal, 'abort'), next('closed')]);
    abort.abort();
    await expect(response).rejects.toBeDefined();
    expect((await ended)[1]).toBe('finished');
  });

  test.each([
    ['Mcp-Name', { headers: { 'Mcp-Name': 'whoami' } }, undefined, -32020],
    ['Mcp-Method', { headers: { 'Mcp-Method': 'tools/list' } }, undefined, -32020],
    ['version', { headers: { 'Mcp-Protocol-Version': '2025-11-25' } }, undefined, -32020],
    ['envelope', {}, { 'io.modelcontextprotocol/clientCapabilities': 7 }, -32602],
  ])('refuses a wrong %s after a good request', async (_, options, meta, code) => {
    const { url } = await setUp({ reusable });
    await stateless(url, toolCall('echo'));
    const response = await stateless(url, toolCall('echo', '', meta), options);
    expect([response.status, (await response.json()).error.code]).toEqual([400, code]);
  });

  test('answers an unknown method with 404, and a GET with 405', async () => {
    const { url } = await setUp({ reusable });
    for (const method of ['prompts/list', 'no/such']) {
      expect((await stateless(url, rpc(method))).status).toBe(404);
    }
    const get = fetch(url, { headers: { 'Mcp-Protocol-Version': '2026-07-28' } });
    expect(await refusalOf(get)).toEqual([405, 'method_not_allowed']);
  });
});

test('each request gets a server of its own, which holds no slot', async () => {
  const { url, built, router } = await setUp();
  for (const user of ['ann', 'bob']) {
    const { caller } = JSON.parse(
      await textOf(stateless(url, toolCall('whoami'), { headers: login(user) })),
    );
    expect(caller.principal).toBe(user);
  }
  expect(built).toMatchObject([
    { sessionId: undefined, closed: ['finished'] },
    { sessionId: undefined, closed: ['finished'] },
  ]);
  expect(router.liveSessionCount()).toBe(0);
});

test('notify reaches both eras, and a resource only its subscribers', async () => {
  const { url, router, registry } = await setUp();
  const uri = 'notes://today';
  const [subscriber, other] = [await open(url), await open(url)];
  await subscriber.ask('resources/subscribe', { uri });
  const streams = [
    await subscriber.listen(),
    await listen(url, { toolsListChanged: true, resourceSubscriptions: [uri] }),
    await other.listen(),
  ];
  await router.notify.resourceUpdated(new URL(uri));
  await router.notify.toolsChanged();
  await registry.close();

  const heard = [];
  for (const stream of streams)
    heard.push((await stream.rest()).flatMap(({ method }) => method ?? []));
  const [updated, changed] = [
    'notifications/resources/updated',
    'notifications/tools/list_changed',
  ];
  expect(heard).toEqual([[updated, changed], [updated, changed], [changed]]);
});

test('listen streams are capped, oldest closed first', async () => {
  const { url, router } = await setUp({ maxSessions: 1 });
  const streams = [];
  for (let count = 0; count < 41; count += 1)
    streams.push(await listen(url, { toolsListChanged: true }));
  await router.notify.toolsChanged();
  const _meta = { 'io.modelcontextprotocol/subscriptionId': 1 };
  expect(await streams[0].rest()).toEqual([
    { jsonrpc: '2.0', id: 1, result: { resultType: 'complete', _meta } },
  ]);
  expect(await streams[1].next()).toBeDefined();
});

test('listen streams are capped in bytes too', async () => {
  const { url } = await setUp({ maxSessions: 1 });
  const resourceSubscriptions = [`notes://${'x'.repeat(30_000)}`];
  const streams = [];
  for (let count = 0; count < 36; count += 1)
    streams.push(await listen(url, { resourceSubscriptions }));
  expect(await streams[0].rest()).toMatchObject([{ result: { resultType: 'complete' } }]);
});

test('a server of an SDK copy that cannot be loaded falls back to sessions, with a warning', async () => {
  const server = () => {
    const inner = buildServer('v2');
    return { server: inner.server, connect: (transport) => inner.connect(transport) };
  };
  const { url, warnings } = await setUp({ server });
  expect(await refusalOf(stateless(url, rpc('server/discover')))).toEqual([
    400,
    'unsupported_version',
  ]);
  expect(warnings).toEqual(['mcp_sdk_mismatch']);
  expect((await (await open(url)).whoami()).client).toBe('wire');
});

test("one principal's running requests are bounded, and leave room for another's", async () => {
  const { url, events } = await setUp();
  const held = [];
  const full = new Promise((resolve) =>
    events.on('held', (call) => held.push(call) === 256 && resolve()),
  );
  const call = (tool, user) => stateless(url, toolCall(tool), { headers: login(user) });
  const running = Array.from({ length: 256 }, async () => (await call('hold', 'ann')).text());
  await full;
  expect(await refusalOf(call('echo', 'ann'))).toEqual([503, 'request_limit_reached']);
  expect((await call('echo', 'bob')).status).toBe(200);
  for (const { finish } of held) finish('');
  await Promise.all(running);
  expect((await call('echo', 'ann')).status).toBe(200);
});

test('a listen stream cannot keep a large request in memory', async () => {
  const { url, built } = await setUp();
  const resourceSubscriptions = Array.from({ length: 4000 }, (_, index) => `notes://${index}`);
  const request = rpc('subscriptions/listen', { notifications: { resourceSubscriptions } });
  const response = await stateless(url, request);
  expect(response.status).toBe(413);
  expect([await refusalOf(response), built]).toEqual([[413, 'listen_too_large'], []]);
});
