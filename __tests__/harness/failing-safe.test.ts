import { gzipSync } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import { InvalidTokenError } from '@modelcontextprotocol/sdk/server/auth/errors.js';
import express from 'express';
import request from 'supertest';
import { harnessGuard, idempotencyKey } from 'sessionward';
import { testRegistry } from '../support/registry.js';
import { remoteStore } from '../support/remote-store.js';
import { serve } from '../support/serve.js';
import { denialIn, fixture, guardedApp, PLAN, playHarness, TESTS } from './guarded-app.js';

const MIB = 2 ** 20;
const WRITE = fixture('claude/PreToolUse.Write');
const post = (url, route, body) => request(url).post(route).type('json').send(body);

test.each(['/claude', '/codex', '/gemini', '/check'])(
  '%s denies what it cannot read',
  async (route) => {
    const { url } = await guardedApp();
    const reasonFor = async (body) => denialIn((await post(url, route, body).expect(200)).body);
    expect(await reasonFor('{"session_id":')).toContain('not valid JSON');
    expect(await reasonFor('')).toContain('empty');
    expect(await reasonFor('[]')).toMatch(/hook_event_name|expected object/);
    expect(await reasonFor(' '.repeat(16 * MIB + 1))).toContain(`larger than ${16 * MIB} bytes`);
  },
);

test.each([
  [{ session_id: undefined }, 'no "session_id"'],
  [{ session_id: {} }, '"session_id" is malformed'],
  [{ tool_name: '' }, '"tool_name" is malformed'],
  [{ tool_input: [] }, '"tool_input" is malformed'],
  [{ cwd: 7 }, '"cwd" is malformed'],
  [{ tool_name: 'Bash', tool_input: { command: 7 } }, 'command is not text'],
  [{ tool_name: 'Bash', tool_input: { command: 'x'.repeat(MIB) } }, 'command is longer than'],
  [{ tool_input: { file_path: 'x'.repeat(4097) } }, 'paths are longer than'],
])('names the fault of a pre-tool event (%#)', async (fields, cause) => {
  const { as } = await guardedApp();
  expect(denialIn(await as('claude').send({ ...WRITE, ...fields }))).toContain(cause);
});

test('reads a body of megabytes', async () => {
  const { as } = await guardedApp();
  const tool_input = { file_path: 'a', content: 'x'.repeat(15 * MIB) };
  expect(await as('claude').send({ ...WRITE, tool_input })).toEqual({});
});

test('never blocks on a post-tool event, even one that it cannot read', async () => {
  const { url, as, decisions } = await guardedApp();
  expect(await as('gemini').send({ hook_event_name: 'AfterTool' })).toEqual({});
  await post(url, '/gemini', '{').set('X-Hook-Event', 'AfterTool').expect(200, {});
  expect(decisions.map(({ action }) => action)).toEqual(['refuse', 'refuse']);
});

test('knows a post-tool event that is too large by the start of its body', async () => {
  const { as } = await guardedApp();
  const tool_response = 'x'.repeat(16 * MIB);
  expect(await as('gemini').send({ hook_event_name: 'AfterTool', tool_response })).toEqual({});
});

test.each([
  ['is too large', 16 * MIB],
  ['finds no room', 200_000],
])('a result that %s shuts the gate whose prerequisite was running', async (_, length) => {
  const { url, registry, as } = await guardedApp({ gates: [TESTS] }, { maxRunningBytes: MIB });
  const { run } = idempotencyKey({ registry });
  for (let user = 0; user < 80; user += 1) {
    void run({ principal: user }, 'k', {}, () => new Promise(() => {}));
  }
  const lost = { hook_event_name: 'PostToolUseFailure', error: 'x'.repeat(length) };
  const agent = as('claude');
  await agent.run('npm test');
  await agent.send(lost);
  await playHarness(url, 'claude', { session_id: 'other' }).send(lost);
  expect(await agent.mayRun('git push')).toBe(true);

  await agent.shell('npm test');
  expect(await agent.send({ ...lost, tool_input: { session_id: 'other' } })).toEqual({});
  expect((await agent.shell('git push')).denial).toContain('has reported no result');
});

test('denies before its harness gives up, while a remote store keeps it waiting', async () => {
  const { store, link } = remoteStore();
  const { as, decisions } = await guardedApp({}, { store });
  let answer;
  link.gate = new Promise((resolve) => (answer = resolve));
  const { denial } = await as('claude', { headers: { 'X-Hook-Timeout-Ms': 50 } }).write();
  expect(denial).toContain("within the hook's time-out");
  answer();
  expect(await as('claude', { headers: { 'X-Hook-Timeout-Ms': 1e12 } }).mayWrite()).toBe(true);
  expect(decisions.map(({ code }) => code)).toEqual(['check_timeout', 'allowed']);
});

test('denies before its harness gives up, while verifyToken keeps it waiting', async () => {
  const { as } = await guardedApp({ verifyToken: () => new Promise(() => {}) });
  const headers = { 'X-Hook-Timeout-Ms': 50, Authorization: 'Bearer dummy' };
  expect((await as('claude', { headers }).write()).denial).toContain("within the hook's time-out");
});

test('closing the registry waits for a hook that is being judged', async () => {
  let onRule;
  const judging = new Promise((resolve) => (onRule = resolve));
  const { store } = remoteStore();
  const events = [];
  const { as, registry } = await guardedApp(
    { rules: [() => new Promise(onRule)] },
    { store: { ...store, close: async () => void events.push('store closed') } },
  );
  registry.on('decision', ({ code }) => events.push(code));
  const writing = as('claude').mayWrite();
  const pass = await judging;
  const closing = registry.close();
  await new Promise(setImmediate);
  pass();
  await Promise.all([closing, writing]);
  expect(events).toEqual(['allowed', 'store closed']);
});

test('accepts a body that the app has parsed, and warns once', async () => {
  const { registry, warnings } = testRegistry();
  const app = express().use(express.json(), harnessGuard({ registry, gates: [PLAN] }));
  const agent = playHarness(await serve(app));
  expect([await agent.mayWrite(), await agent.mayRun('ls')]).toEqual([false, true]);
  expect(warnings).toEqual(['hook_body_already_parsed']);
});

test('refuses a foreign Origin, unless it is listed', async () => {
  const from = (url, origin) => post(url, '/claude', WRITE).set('Origin', origin);
  const { url } = await guardedApp();
  expect((await from(url, 'https://app.example').expect(403)).body.code).toBe('origin_not_allowed');
  await request(url).get('/state?session_id=s1').set('Origin', 'https://app.example').expect(403);
  await from(url, 'http://localhost:5173').expect(200);
  const listing = await guardedApp({ allowedOrigins: ['https://app.example'] });
  await from(listing.url, 'https://app.example').expect(200);
});

test("denies when the app's identify throws, and keeps the error from the model", async () => {
  const { as, warnings } = await guardedApp({}, { identify: () => JSON.parse('secret') });
  expect((await as('claude').write()).denial).toMatch(/its log has the cause\.$/);
  expect(warnings).toEqual(['check_failed']);
});

test('dryRun reports each denial, denies nothing, and follows what really ran', async () => {
  const rules = [({ input }) => (input.command === 'deploy' ? { ask: 'Sure?' } : undefined)];
  const { as, decisions } = await guardedApp({ gates: [PLAN, TESTS], rules, dryRun: true });
  const agent = as('claude');
  await agent.run('npm test');
  const calls = [
    await agent.write(),
    await agent.shell('git push'),
    await agent.shell('deploy'),
    await agent.begin({}),
  ];
  expect(calls.map(({ answer }) => answer)).toEqual([{}, {}, {}, {}]);
  expect(decisions.slice(1)).toMatchObject([
    {
      part: 'harness',
      action: 'deny',
      gate: 'plan',
      tool: 'Write',
      harness: 'claude',
      dryRun: true,
    },
    { action: 'deny', gate: 'tests' },
    { action: 'ask' },
    { action: 'deny', code: 'malformed_event', dryRun: true },
  ]);
});

describe('verifyToken', () => {
  const verifyToken = async (token) => {
    if (token === 'broken') throw new Error(`cannot check ${token}`);
    return token.startsWith('ann-') ? { principal: 'ann' } : null;
  };
  const bearing = (token) => ({ headers: { Authorization: `bearer ${token}` } });

  test("keeps a principal's gates across tokens", async () => {
    const { as, url } = await guardedApp({ gates: [PLAN], verifyToken });
    await as('claude', bearing('ann-1')).plan();
    expect(await as('claude', bearing('ann-2')).mayWrite()).toBe(true);
    const { body } = await request(url).get('/state').set(bearing('ann-3').headers);
    expect(body.sessions).toMatchObject([{ owner: 'principal:ann' }]);
  });

  test('denies a missing, bad or uncheckable token, and stores nothing for it', async () => {
    const { as, url, registry } = await guardedApp({ verifyToken });
    expect((await as('claude').write()).denial).toContain('no bearer token');
    expect((await as('codex', bearing('bad')).write()).denial).toContain('not valid');
    expect((await as('gemini', bearing('broken')).write()).denial).toMatch(/verifyToken failed\.$/);
    expect(process.emitWarning.mock.calls[0][0]).toMatch(/cannot check <token>$/);
    await as('claude', bearing('bad')).plan();
    await request(url)
      .get('/state?session_id=s1')
      .expect('WWW-Authenticate', /^Bearer /)
      .expect(401);
    expect((await registry.snapshot()).harness.entries).toBe(0);
  });

  test('checks the token before it reads the body', async () => {
    const { url, decisions } = await guardedApp({ verifyToken });
    const body = gzipSync(`[${'{},'.repeat(5_000_000)}{}]`);
    const send = (token) =>
      fetch(`${url}/claude`, {
        method: 'POST',
        body,
        headers: { 'Content-Encoding': 'gzip', ...bearing(token).headers },
      });
    expect(denialIn(await (await send('bad')).json())).toContain('not valid');
    expect(denialIn(await (await send('ann-1')).json())).toContain('too many values');
    expect(decisions.map(({ code }) => code)).toEqual(['invalid_token', 'event_too_large']);
  });

  test('with a bad token, denies a pre-tool event and no other, whatever its size', async () => {
    const { as } = await guardedApp({ verifyToken });
    const { send } = as('gemini', bearing('bad'));
    for (const content of ['', 'x'.repeat(MIB)]) {
      for (const hook_event_name of ['AfterTool', 'AfterAgent', 'SessionStart']) {
        expect(await send({ hook_event_name, tool_input: { content } })).toEqual({});
      }
      const tool_input = { hook_event_name: 'AfterTool', content };
      expect(denialIn(await send({ tool_input, hook_event_name: 'BeforeTool' }))).toContain(
        'not valid',
      );
    }
  });

  test.each(['json', 'text', 'raw', 'urlencoded'])(
    'with a bad token, knows a post-tool event behind express.%s()',
    async (parser) => {
      const { registry } = testRegistry();
      const options = parser === 'urlencoded' ? { extended: false } : { type: '*/*' };
      const app = express().use(express[parser](options), harnessGuard({ registry, verifyToken }));
      await post(await serve(app), '/gemini', { hook_event_name: 'AfterTool' }).expect(200, {});
    },
  );

  test("takes an MCP SDK's verifier, with its user, its expiry and its error", async () => {
    const { as, clock, decisions } = await guardedApp({
      async verifyToken(token) {
        if (token !== 'good') throw new InvalidTokenError('Unknown token');
        return { token, clientId: 'cli', scopes: [], expiresAt, extra: { sub: 'ann' } };
      },
    });
    const expiresAt = clock.now / 1000 + 60;
    await as('claude', bearing('good')).write();
    await as('claude', bearing('bad')).write();
    clock.advance(60_000);
    await as('claude', bearing('good')).write();
    expect(decisions).toMatchObject([
      { code: 'allowed', principal: 'ann' },
      { code: 'invalid_token' },
      { code: 'invalid_token' },
    ]);
  });
});

test.each([
  [{ gate: [] }, 'The options are registry, gates'],
  [{ gates: [PLAN, PLAN] }, 'a name of its own'],
  [{ gates: [{ name: 'g', blocks: [] }] }, '"gates[0].blocks"'],
  [{ gates: [{ name: 'g', blocks: [{ kind: 'edit' }] }] }, '"gates[0].blocks[0].kind"'],
  [{ gates: [{ name: 'g', blocks: [{ commands: 'ls' }] }] }, 'Unrecognized key'],
  [{ gates: [{ name: 'g', blocks: [{ command: 'git *' }] }] }, 'plain words'],
  [{ gates: [{ name: 'g', blocks: [{ path: '!docs/**' }] }] }, 'cannot be negated'],
  [{ gates: [{ name: 'g', blocks: [{ outcome: 'any' }] }] }, 'belongs in "openedBy"'],
  [{ gates: [{ name: 'g', blocks: [{ command: 'rm', path: 'a' }] }] }, 'not both'],
  [{ gates: [{ name: 'g', blocks: [{ tool: '(?<=a)b' }] }] }, 'use a predicate'],
  ...[
    {},
    { command: undefined },
    { outcome: 'any' },
    { harness: 'codex' },
    { command: '' },
    { command: ' ' },
    { tool: '' },
    { path: '' },
    { kind: [] },
    { tool: [] },
    [],
  ].map((opener) => [{ gates: [{ ...PLAN, openedBy: [opener] }] }, 'gates[0].openedBy[0]']),
  [{ flood: () => {} }, 'the result of floodGuard()'],
])('refuses the options %j at start-up', (options, message) => {
  expect(() => harnessGuard(options)).toThrow(message);
});
