import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { harnessGuard } from 'sessionward';
import { denialIn, fixture, FIXTURES, guardedApp, HARNESSES, PLAN } from './guarded-app.js';

const KINDS = {
  shell: ['Bash', 'run_shell_command'],
  read: ['Read', 'read_file', 'list_directory'],
  write: ['Write', 'Edit', 'apply_patch', 'write_file', 'replace'],
  mcp: ['plan'],
  agent: ['Agent', 'spawn_agent', 'invoke_agent'],
  other: ['complete_task', 'multi_agent_v1wait_agent'],
};

async function watching(harness, session) {
  const calls = [];
  const app = await guardedApp({ rules: [(call) => void calls.push(call)] });
  return { ...app, calls, agent: app.as(harness, session) };
}

describe.each(HARNESSES)('the payloads recorded from %s', (harness) => {
  const names = readdirSync(join(FIXTURES, harness)).map((file) => file.slice(0, -5));
  const recorded = (name) => fixture(`${harness}/${name}`);
  const [pre, post] =
    harness === 'gemini' ? ['BeforeTool', 'AfterTool'] : ['PreToolUse', 'PostToolUse'];

  test('each pass with {}, and reach the rules with their kind, session and agent', async () => {
    const { agent, calls, decisions } = await watching(harness);
    for (const name of names) expect([name, await agent.send(recorded(name))]).toEqual([name, {}]);

    const checked = names.filter((name) => name.includes(pre)).map(recorded);
    expect(calls.map(({ caller, input }) => [caller.session, caller.agent, input])).toEqual(
      checked.map((payload) => [payload.session_id, payload.agent_id, payload.tool_input]),
    );
    for (const { kind, tool } of calls) expect(KINDS[kind]).toContain(tool);
    expect(decisions.map(({ action }) => action)).toEqual(checked.map(() => 'allow'));
  });

  test('are denied in the exact shape that it obeys, until a recorded success', async () => {
    const agent = (await guardedApp({ gates: [PLAN] })).as(harness);
    const write = { claude: 'Write', codex: 'apply_patch', gemini: 'write_file' }[harness];
    const plan = harness === 'gemini' ? 'mcp_brain_plan' : 'mcp__brain__plan';
    const failure = { claude: `PostToolUseFailure.${plan}`, gemini: `${post}.${plan}.2` }[harness];
    const reason = expect.stringMatching(
      /^The "plan" gate blocks this call\. .* Call plan first\.$/,
    );
    const hookSpecificOutput = {
      hookEventName: 'PreToolUse',
      permissionDecision: 'deny',
      permissionDecisionReason: reason,
    };
    expect(await agent.send(recorded(`${pre}.${write}`))).toEqual(
      harness === 'gemini' ? { decision: 'deny', reason } : { hookSpecificOutput },
    );

    await agent.send(recorded(`${pre}.${plan}.2`));
    if (failure) await agent.send(recorded(failure));
    expect(denialIn(await agent.send(recorded(`${pre}.${write}`)))).toBeDefined();

    await agent.send(recorded(`${pre}.${plan}`));
    await agent.send(recorded(`${post}.${plan}`));
    expect(await agent.send(recorded(`${pre}.${write}`))).toEqual({});
  });
});

test('a rule sees the call in neutral terms', async () => {
  const { agent, calls } = await watching('claude', { user: 'ann', agent_id: 'a1' });
  await agent.shell('cd x && sudo git push');
  await agent.begin({ tool_name: 'mcp__a__b__plan', mcp_server: { name: 'a__b' } });
  expect(calls).toMatchObject([
    {
      harness: 'claude',
      caller: { principal: 'ann', session: 's1', agent: 'a1' },
      tool: 'Bash',
      kind: 'shell',
      commands: [
        ['cd', 'x'],
        ['sudo', 'git', 'push'],
        ['git', 'push'],
      ],
      paths: [],
      cwd: '/home/dev/project',
    },
    { tool: 'plan', server: 'a__b', kind: 'mcp' },
  ]);
  expect(calls[0].signal.aborted).toBe(false);
});

test('paths lists every file of a Codex patch, also one that is sent through the shell', async () => {
  const { agent, calls } = await watching('codex');
  const patch = [
    '*** Begin Patch',
    '*** Add File: new.txt',
    '+*** Add File: quoted.txt',
    '*** Update File: src/../old.txt',
    '*** Move to: /moved.txt',
    '  *** Delete File: gone.txt ',
    '*** End Patch',
  ];
  await agent.begin({ tool_name: 'apply_patch', tool_input: { command: patch.join('\r\n') } });
  await agent.shell(`apply_patch <<'END'\n${patch.join('\n')}\nEND`);
  const inProject = (name) => `/home/dev/project/${name}.txt`;
  const paths = [inProject('new'), inProject('old'), '/moved.txt', inProject('gone')];
  expect(calls).toMatchObject([
    { kind: 'write', paths },
    { kind: 'shell', paths },
  ]);
});

test('a gate on writes holds for a patch that is sent through the shell', async () => {
  const agent = (await guardedApp({ gates: [PLAN] })).as('codex');
  expect(await agent.mayRun("apply_patch <<'END'\n*** Add File: a\n+a\nEND")).toBe(false);
});

test('a patch that follows a cd is in that folder', async () => {
  const { as } = await guardedApp({ gates: [{ name: 'paths', blocks: [{ path: 'src/**' }] }] });
  const patchIn = (folder) => `cd ${folder} && apply_patch <<'END'\n*** Add File: a\n+a\nEND`;
  expect(await as('codex').mayRun(patchIn('src'))).toBe(false);
  expect(await as('codex').mayRun(patchIn('docs'))).toBe(true);
});

test.each([
  ['src\\**', 'write folders with "/"'],
  ['~/.ssh/**', 'use "**/"'],
])('refuses the glob %s, which could match no path', (path, advice) => {
  expect(() => harnessGuard({ gates: [{ name: 'paths', blocks: [{ path }] }] })).toThrow(advice);
});

test('a patch is the prerequisite only if all its files are', async () => {
  const agent = (await guardedApp({ gates: [{ ...PLAN, openedBy: [{ path: 'PLAN.md' }] }] })).as(
    'codex',
  );
  expect(await agent.mayWrite('PLAN.md\n+x\n*** Add File: src/a.ts')).toBe(false);
  expect(await agent.mayWrite('PLAN.md')).toBe(true);
});

test.each([
  ['/p', 'src/a.ts', false],
  ['/p', '/p/docs/../src/.hidden/a.ts', false],
  ['/p/', '../p//SRC/a.ts', false],
  ['/p', 'src/line\nbreak', false],
  ['/p', '/etc/hosts', false],
  ['/p', 'src/../docs/a.md', true],
  ['/p', '/p2/src/a.ts', true],
  ['/src/p', 'a.ts', true],
  ['C:\\p', 'docs\\..\\src\\a.ts', false],
  ['C:\\p', 'c:/P/src/a.ts', false],
  ['C:\\p', '\\\\?\\C:\\p\\src\\a.ts', false],
  ['C:\\p', '/c/p/src/a.ts', false],
  ['\\\\host\\share\\p', 'src\\a.ts', false],
  ['C:\\p', 'D:\\p\\src\\a.ts', true],
  [null, 'docs\\..\\src\\a.ts', false],
])('in %s, a write to %j passes the globs src/** and /etc/*: %s', async (cwd, path, passes) => {
  const blocks = [{ path: 'src/**' }, { path: '/etc/*' }];
  const { as } = await guardedApp({ gates: [{ name: 'paths', blocks }] });
  expect(await as('claude', { cwd }).mayWrite(path)).toBe(passes);
});

test('a relative glob still holds after the agent has changed folder', async () => {
  const { as } = await guardedApp({ gates: [{ name: 'paths', blocks: [{ path: 'src/**' }] }] });
  await as('claude', { cwd: '/p' }).send({ hook_event_name: 'SessionStart' });
  expect(await as('claude', { cwd: '/p/src/deep' }).mayWrite('a.ts')).toBe(false);
});

test.each([
  ['make_plan', 'mcp__plugin_team_brain__make_plan', true],
  ['make-plan', 'mcp__brain__make_plan', true],
  ['mcp__brain__*', 'mcp__brain__files/read', true],
  ['mcp__brain__*', 'mcp__other__plan', false],
  ['{Web,Note}*', 'webfetch', true],
  ['plan', 'mcp__brain__make_plan', false],
])('the tool matcher %s on %s: %s', async (tool, tool_name, matches) => {
  const { as } = await guardedApp({ gates: [{ name: 'tools', blocks: [{ tool }] }] });
  expect((await as('claude').begin({ tool_name })).denial !== undefined).toBe(matches);
});
