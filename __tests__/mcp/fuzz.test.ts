import { request as httpRequest } from 'node:http';
import { text as textOfStream } from 'node:stream/consumers';
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { bearer, setUp, verifyToken } from './support/router.js';
import { HELLO, open, post, rpc, stateless, toolCall } from './support/wire.js';

const RUNS = { seed: 20_260_728, numRuns: 120 };
const DEEP = `${'{"a":'.repeat(20_000)}1${'}'.repeat(20_000)}`;

const odd = fc.oneof(
  fc.jsonValue({ maxDepth: 2 }),
  fc.constantFrom('__proto__', 'a\r\nb', 'x'.repeat(5000), 1.5, 2 ** 53, null, '<deep>'),
  fc.constant(JSON.parse('{"__proto__":{"polluted":true}}')),
);
/** Mostly the good value, so that a message gets far enough for its odd part to matter. */
const mostly = (...values) =>
  fc.oneof({ arbitrary: fc.constantFrom(...values), weight: 5 }, { arbitrary: odd, weight: 1 });
const some = (fields) => fc.record(fields, { requiredKeys: [] });

const meta = some({
  progressToken: mostly(1),
  'claudecode/toolUseId': odd,
  sessionId: odd,
  threadId: odd,
  traceparent: odd,
  'io.modelcontextprotocol/related-task': mostly(undefined),
  'io.modelcontextprotocol/logLevel': mostly(undefined),
  'io.modelcontextprotocol/clientInfo': mostly(HELLO.clientInfo),
  'io.modelcontextprotocol/clientCapabilities': mostly({}),
});
const method = fc.constantFrom(
  'initialize',
  'ping',
  'tools/call',
  'tools/list',
  'resources/read',
  'resources/subscribe',
  'logging/setLevel',
  'notifications/cancelled',
  'server/discover',
  'constructor',
);
const params = fc.record({
  name: mostly('echo', 'connect_session'),
  arguments: mostly({}, { token: '<deep>' }),
  uri: mostly('notes://today'),
  level: mostly('info'),
  requestId: mostly(1),
  protocolVersion: mostly(HELLO.protocolVersion),
  capabilities: mostly({}),
  clientInfo: mostly(HELLO.clientInfo),
  _meta: fc.oneof({ arbitrary: meta, weight: 5 }, odd),
});
const message = fc.oneof(
  {
    arbitrary: fc.record({ jsonrpc: mostly('2.0'), id: mostly(1, 'a', undefined), method, params }),
    weight: 6,
  },
  some({ jsonrpc: mostly('2.0'), id: mostly(1), method: odd, params: odd }),
  fc.record({ jsonrpc: mostly('2.0'), id: mostly(0), result: odd, error: mostly(undefined) }),
);
const serialised = (value) => JSON.stringify(value).replaceAll('"<deep>"', DEEP);

function expectClean(status, body) {
  expect([200, 202, 204, 400, 401, 403, 404, 405, 406, 413, 415]).toContain(status);
  expect(status < 400 || typeof JSON.parse(body).error.message === 'string').toBe(true);
  expect(body).not.toMatch(/\bat .*:\d+:\d+/);
  expect({}.polluted).toBeUndefined();
}

/** Unlike fetch, this sends any header that HTTP can carry. It leaves a stream unread. */
function send(url, verb, headers, body) {
  return new Promise((resolve, reject) => {
    const sent = httpRequest(url, { method: verb, headers }, (response) => {
      if (response.headers['content-type'] !== 'text/event-stream') {
        return resolve(textOfStream(response).then((text) => [response.statusCode, text]));
      }
      response.destroy();
      resolve([response.statusCode, '']);
    });
    sent.on('error', reject).end(body);
  });
}

test.each([
  { sdk: 'v1' },
  { sdk: 'v2' },
  { sdk: 'v2', reusable: true, verifyToken, pairing: true },
])('any JSON-RPC gets a clean answer, and the session lives on, with %j', async (options) => {
  const { url, warnings } = await setUp(options);
  const session = await open(url);
  const body = fc.oneof({ arbitrary: message, weight: 4 }, fc.array(message, { maxLength: 3 }));
  await fc.assert(
    fc.asyncProperty(body, async (value) => {
      const response = await session.send(serialised(value));
      expectClean(response.status, await response.text());
    }),
    RUNS,
  );
  expect([await session.status(), warnings]).toEqual([200, []]);
});

test.each([false, true])(
  'any stateless request gets a clean answer, reusable: %s',
  async (reusable) => {
    const { url, warnings, built, registry } = await setUp({ reusable });
    const envelope = {
      'io.modelcontextprotocol/protocolVersion': '2026-07-28',
      'io.modelcontextprotocol/clientCapabilities': {},
    };
    await fc.assert(
      fc.asyncProperty(
        method,
        params,
        meta,
        mostly(1, undefined),
        async (name, given, extra, id) => {
          const request = { ...rpc(name, { ...given, _meta: { ...envelope, ...extra } }), id };
          const response = await post(url, serialised(request), {
            'Mcp-Protocol-Version': '2026-07-28',
            'Mcp-Method': name,
            'Mcp-Name': name === 'tools/call' ? 'echo' : 'notes://today',
          });
          expectClean(response.status, await response.text());
        },
      ),
      RUNS,
    );
    expect([(await stateless(url, toolCall('echo'))).status, warnings]).toEqual([200, []]);
    await registry.close();
    expect(built.filter(({ closed }) => closed.length !== 1)).toEqual([]);
  },
);

test('any headers get a clean answer, and none but the right token is let in', async () => {
  const { url, warnings } = await setUp({
    verifyToken: (token) => token === 'ann' && verifyToken(token),
  });
  const session = await open(url, bearer('ann'));
  const unit = fc.integer({ min: 0x21, max: 0xff }).filter((code) => code !== 0x7f);
  const junk = fc.oneof(
    fc.string({ unit: unit.map((code) => String.fromCharCode(code)), minLength: 1 }),
    fc.constantFrom('__proto__', 'x'.repeat(1000), '[', 'a:b:c', '*/*;q=0'),
  );
  const header = (good) => fc.oneof({ arbitrary: fc.constant(good), weight: 4 }, junk);
  const headers = fc.record({
    Authorization: header('bEARER  ann'),
    'Mcp-Session-Id': header(session.id),
    'Mcp-Protocol-Version': header('2025-11-25'),
    'Content-Type': header('application/json'),
    'Content-Encoding': header('identity'),
    Accept: header('*/*'),
    Origin: header('http://localhost:5173'),
    'X-Trace': junk,
    Host: fc.constantFrom('localhost', 'a b', '[', 'a:b:c', 'user@x'),
  });
  await fc.assert(
    fc.asyncProperty(fc.constantFrom('POST', 'GET'), headers, async (verb, given) => {
      const call = verb === 'POST' ? JSON.stringify(toolCall('whoami')) : undefined;
      const [status, body] = await send(url, verb, given, call);
      expectClean(status, body);
      expect(body).not.toContain('isError');
      expect(status < 400 && given.Authorization !== 'bEARER  ann').toBe(false);
    }),
    RUNS,
  );
  expect(warnings).toEqual([]);
});

test("no Last-Event-ID gets another session's events", async () => {
  const { url, built } = await setUp();
  const theirs = await (await open(url)).listen();
  await built[0].server.sendLoggingMessage({ level: 'error', data: 'secret' });
  await theirs.next();
  const [logId] = theirs.lastEventId.split('.');
  const eventId = fc
    .tuple(
      fc.constantFrom('', 'call.', 'call.call.'),
      fc.constantFrom(logId, '__proto__abc', '', 'é'.repeat(2000)),
      fc.constantFrom('.0', '.1', '.-1', `.${'9'.repeat(15)}`, '.1e9', '', '.0.0'),
    )
    .map((parts) => parts.join(''));
  await fc.assert(
    fc.asyncProperty(eventId, async (id) => {
      const session = await open(url);
      const response = await session.get({ 'Last-Event-ID': id });
      await session.delete();
      const body = await response.text();
      expectClean(response.status, body);
      expect(body).not.toMatch(/secret|é/);
    }),
    { ...RUNS, numRuns: 40 },
  );
});
