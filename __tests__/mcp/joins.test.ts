import { describe, expect, test } from '@jest/globals';
import { floodGuard, harnessGuard } from 'sessionward';
import { testRegistry } from '../support/registry.js';
import { login, MINUTE, setUp } from './support/router.js';
import { notification, open, post, rpc, stateless, toolCall } from './support/wire.js';

const ann = login('ann');
const claude = (id) => ({ 'claudecode/toolUseId': id });
const gates = [{ name: 'plan', blocks: [{ kind: 'write' }], hint: 'Plan first.' }];

async function setUpJoined({ hookCharges = false, ...options } = {}) {
  const context = testRegistry();
  const { registry } = context;
  const flood = floodGuard({ registry, softCapAfter: 1, blockAfter: 2 });
  const hooks = harnessGuard({ registry, gates, flood: hookCharges ? flood : undefined });
  const mount = (app, router) => app.use('/hooks', hooks).use('/mcp', router);
  const served = await setUp({ context, flood, mount, ...options });
  async function preTool(event, headers = ann) {
    const payload = { hook_event_name: 'PreToolUse', session_id: 's', tool_input: {}, ...event };
    const response = await post(`${served.origin}/hooks/claude`, payload, headers);
    return (await response.json()).hookSpecificOutput?.permissionDecision ?? 'allow';
  }
  const announce = (id, agent, headers) =>
    preTool({ tool_name: 'mcp__test__whoami', tool_use_id: id, agent_id: agent }, headers);
  return { ...served, preTool, announce };
}

describe.each([
  ['a session', {}, async (url) => (await open(url, ann)).send],
  ['the stateless era', {}, (url) => (body) => stateless(url, body, { headers: ann })],
  ['the pool', { reusable: true }, (url) => (body) => stateless(url, body, { headers: ann })],
])('in %s', (_, options, senderFor) => {
  async function start(more) {
    const context = await setUpJoined({ ...options, ...more });
    const send = await senderFor(context.url);
    async function whoami(meta) {
      const { result } = await (await send(toolCall('whoami', '', meta))).json();
      return result.isError
        ? { refused: result.content[0].text }
        : JSON.parse(result.content[0].text);
    }
    return { ...context, send, whoami };
  }

  test('only tools/call is charged, and a block is a result that says when to retry', async () => {
    const { send, whoami, clock } = await start();
    for (let count = 0; count < 3; count += 1) await send(rpc('tools/list'));
    expect((await whoami()).flood).toMatchObject({ count: 1, softCapped: false });
    expect((await whoami()).flood).toMatchObject({ count: 2, softCapped: true });
    expect((await whoami()).refused).toMatch(/Retry in 60 s/);
    expect((await (await send(rpc('tools/list'))).json()).result.tools).toBeDefined();
    clock.advance(MINUTE);
    expect((await whoami()).flood.count).toBe(1);
  });

  test("a Claude Code subagent's flood spares its sibling", async () => {
    const { announce, whoami } = await start();
    const answers = [];
    for (const [index, agent] of ['loop', 'loop', 'loop', 'calm'].entries()) {
      await announce(`call-${index}`, agent);
      answers.push(await whoami(claude(`call-${index}`)));
    }
    expect(answers[2].refused).toBeDefined();
    expect(answers[3]).toMatchObject({
      caller: { session: 's', agent: 'calm' },
      flood: { count: 1 },
    });
  });

  test("reads Codex's session and subagent from _meta", async () => {
    const { whoami } = await start();
    const main = await whoami({ sessionId: 's', threadId: 's', callId: 'a' });
    const sub = await whoami({ sessionId: 's', threadId: 't', callId: 'b' });
    expect([main.caller.session, main.caller.agent]).toEqual(['s', undefined]);
    expect(sub).toMatchObject({ caller: { session: 's', agent: 't' }, flood: { count: 1 } });
  });

  test('a call that the hook paid for is free once, and only to its owner', async () => {
    const { announce, whoami } = await start({ hookCharges: true });
    await announce('paid', 'a');
    expect((await whoami(claude('paid'))).flood.count).toBe(1);
    expect((await whoami(claude('paid'))).flood.count).toBe(2);

    await announce('foreign', 'b', login('bob'));
    const [foreign, forged] = [await whoami(claude('foreign')), await whoami(claude('forged'))];
    expect([foreign.caller.agent, foreign.flood.count, forged.flood.count]).toEqual([
      undefined,
      1,
      2,
    ]);
  });
});

test("an unattributed call spends its MCP session's budget, which never blocks a DELETE", async () => {
  const { url } = await setUpJoined();
  const [first, second] = [await open(url, ann), await open(url, ann)];
  for (let count = 0; count < 3; count += 1) await first.call('echo');
  const { caller, flood } = await second.whoami();
  expect([caller.session, flood.count]).toEqual([undefined, 1]);
  expect((await first.send(notification('notifications/cancelled', { requestId: 1 }))).status).toBe(
    202,
  );
  expect((await first.delete()).status).toBe(200);
});

test("a handler opens its owner's gate, with no session known", async () => {
  const { url, registry, preTool } = await setUpJoined();
  expect(await preTool({ tool_name: 'Write' })).toBe('deny');
  await registry.mark((await (await open(url, ann)).whoami()).caller, 'plan');
  expect(await preTool({ tool_name: 'Write' })).toBe('allow');
  expect(await preTool({ tool_name: 'Write' }, login('bob'))).toBe('deny');
});

test("endSession ends that session's MCP sessions, live or not, and no others", async () => {
  const mount = (app, router) => app.use('/sessions/:sessionId/mcp', router);
  const { origin, registry, clock } = await setUp({ mount });
  const under = (name, user) => open(`${origin}/sessions/${name}/mcp`, login(user));
  const sessions = [await under('a', 'ann')];
  clock.advance(30 * MINUTE);
  sessions.push(await under('a', 'ann'), await under('b', 'ann'), await under('a', 'bob'));
  const stream = await sessions[1].listen();

  await registry.endSession({ principal: 'ann', session: 'a' });
  expect(await stream.rest()).toEqual([]);
  expect(await Promise.all(sessions.map((session) => session.status()))).toEqual([
    404, 404, 200, 200,
  ]);
});

test('no decision event holds a whole session id', async () => {
  const { url, decisions, clock } = await setUpJoined();
  const session = await open(url, ann);
  clock.advance(30 * MINUTE);
  for (let count = 0; count < 3; count += 1) await session.call('echo');
  await session.at(url, login('bob')).status();
  expect(decisions.map(({ action }) => action)).toEqual([
    'evict',
    'rebuild',
    'soft-cap',
    'refuse',
    'refuse',
  ]);
  expect(JSON.stringify(decisions)).not.toContain(session.id.slice(0, 9));
});
