import { expect, test } from '@jest/globals';
import express from 'express';
import { mcpSessionRouter } from 'sessionward';
import { setUp } from './support/router.js';
import {
  HELLO,
  initialize,
  open,
  post,
  refusalOf,
  rpc,
  sessionAt,
  textOf,
  toolCall,
} from './support/wire.js';

test.each([
  ['no parser', []],
  ['express.json', [express.json()]],
  ['express.raw', [express.raw({ type: '*/*' })]],
])('reads the body behind %s', async (_, parsers) => {
  const { url } = await setUp({ mount: (app, router) => app.use('/mcp', ...parsers, router) });
  expect(await (await open(url)).call('echo', 'hi')).toBe('hi');
});

test.each(['use', 'all'])(
  'under app.%s, serves the mount path and nothing below it',
  async (verb) => {
    const { url } = await setUp({
      mount(app, router) {
        app.all(/./, (_req, _res, next) => next());
        app[verb]('/mcp', router);
        app.get('/mcp/health', (_req, res) => res.send('ok'));
      },
    });
    const session = await open(url);
    expect(await session.at(`${url}/?x=1`).call('echo', 'hi')).toBe('hi');
    expect(await (await fetch(`${url}/health`)).text()).toBe('ok');
  },
);

test('refuses a foreign origin before it builds anything', async () => {
  const { url, built, codes } = await setUp();
  const response = await initialize(url, { Origin: 'https://elsewhere.example' });
  expect(response.headers.get('access-control-allow-origin')).toBeNull();
  expect(await refusalOf(response)).toEqual([403, 'origin_not_allowed']);
  expect(built).toEqual([]);
  expect(codes('refuse')).toEqual(['origin_not_allowed']);
});

test('gives an allowed origin what a browser needs', async () => {
  const Origin = 'https://app.example';
  const { url } = await setUp({ allowedOrigins: [Origin], verifyToken: () => null });
  const asked = 'authorization, mcp-session-id, mcp-param-region';
  const preflight = await fetch(url, {
    method: 'OPTIONS',
    headers: { Origin, 'Access-Control-Request-Headers': asked },
  });
  expect(preflight.status).toBe(204);
  expect(Object.fromEntries(preflight.headers)).toMatchObject({
    'access-control-allow-origin': Origin,
    'access-control-allow-headers': asked,
    'access-control-allow-methods': 'GET, POST, DELETE',
  });
  const { headers } = await initialize(url, { Origin });
  expect(headers.get('access-control-expose-headers')).toMatch(/Mcp-Session-Id, WWW-Authenticate/);
  expect(headers.get('vary')).toBe('Origin');
});

test('works behind a proxy that Express was not told to trust', async () => {
  const { url, warnings } = await setUp();
  const session = await open(url, { 'X-Forwarded-For': '203.0.113.9', Forwarded: 'for=x' });
  expect(await session.status()).toBe(200);
  expect(warnings).toEqual([]);
});

test('names the cause of each refusal', async () => {
  const { url } = await setUp({ maxBodyBytes: 8192 });
  const session = await open(url);
  const refusals = {
    malformed_body: [400, post(url, '{"jsonrpc":')],
    body_too_large: [413, session.send(toolCall('echo', 'x'.repeat(8192)))],
    invalid_message: [400, post(url, rpc('initialize', {}))],
    handshake_too_large: [
      413,
      initialize(url, {}, { ...HELLO, capabilities: { x: 'x'.repeat(5000) } }),
    ],
    session_required: [400, post(url, rpc('ping'))],
    session_not_found: [404, sessionAt(url, 'x'.repeat(32)).send(rpc('ping'))],
    unsupported_version: [
      400,
      session.at(url, { 'Mcp-Protocol-Version': '1999' }).send(rpc('ping')),
    ],
    not_acceptable: [406, session.get({ Accept: 'application/json' })],
    method_not_allowed: [405, fetch(url, { method: 'PUT' })],
  };
  for (const [code, [status, response]] of Object.entries(refusals)) {
    expect(await refusalOf(response)).toEqual([status, code]);
  }
});

test('takes a byte-order mark, a charset and nulls for absent fields', async () => {
  const { url } = await setUp();
  const session = (await open(url)).at(url, { 'Content-Type': 'Application/JSON; charset=UTF-8' });
  const call = rpc('tools/call', { name: 'echo', arguments: null, _meta: null });
  expect(await textOf(session.send(`\uFEFF${JSON.stringify({ ...call, extra: 1 })}\r\n`))).toBe('');
  expect(await session.call('echo', 'x', { progressToken: null })).toBe('x');
  expect((await session.ask('tools/list', null)).result.tools).not.toEqual([]);
});

test('opens a session for a client whose icons are too large to keep', async () => {
  const { url, clock } = await setUp({ idleTtlMs: 5000 });
  const icons = [{ src: `data:image/png;base64,${'A'.repeat(20_000)}` }];
  const session = await open(url, {}, { ...HELLO, clientInfo: { ...HELLO.clientInfo, icons } });
  clock.advance(5000);
  expect((await session.whoami()).client).toBe('wire');
});

test('initialize with a stale id opens a new session', async () => {
  const { url } = await setUp();
  const response = await initialize(url, { 'Mcp-Session-Id': 'stale' });
  expect(await sessionAt(url, response.headers.get('mcp-session-id')).status()).toBe(200);
});

test('a v2 handler gets the request as a web Request', async () => {
  const { url, next } = await setUp();
  const answer = (await open(url)).at(`${url}?a=1`, { 'X-Trace': 't' }).call('hold');
  const { raw, finish } = await next('held');
  expect(raw.http.req).toBeInstanceOf(Request);
  expect(raw.http.req.clone()).toMatchObject({ url: `${url}?a=1`, method: 'POST' });
  finish('');
  await answer;
});

test.each([
  [{}, /option "server"/],
  [{ server() {}, pairing: true }, /"pairing" needs "verifyToken"/],
  [{ server() {}, maxSessions: 2, maxUnauthenticatedSessions: 3 }, /at most "maxSessions"/],
  [{ server() {}, maxSesions: 2 }, /The options are .*maxSessions/],
  [{ server() {}, flood: {} }, /the result of floodGuard/],
])('refuses the options %j at start-up', (options, message) => {
  expect(() => mcpSessionRouter(options)).toThrow(message);
});
