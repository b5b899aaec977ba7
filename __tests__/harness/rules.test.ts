import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { guardedApp, PLAN, TESTS } from './guarded-app.js';

/** A rule that holds `git push` until the test lets it go. */
function holdingRule() {
  const hold = {};
  hold.reached = new Promise((reached) => {
    hold.rule = (call) =>
      call.input.command === 'git push'
        ? new Promise((release) => reached({ call, release }))
        : undefined;
  });
  return hold;
}

test('run in order after the gates, and stop at the first deny, which beats an ask', async () => {
  const ran = [];
  const rule = (name, result) => async () => (ran.push(name), result);
  const rules = [rule(1), rule(2, { ask: 'Sure?' }), rule(3, { deny: 'No.' }), rule(4)];
  const agent = (await guardedApp({ gates: [PLAN], rules })).as('claude');
  await agent.write();
  expect(ran).toEqual([]);
  expect((await agent.shell('ls')).denial).toBe('No.');
  expect(ran).toEqual([1, 2, 3]);
});

test('an ask reaches Claude Code, and is a deny where the harness would run or hang', async () => {
  const { as, decisions } = await guardedApp({ rules: [() => ({ ask: 'Sure?' })] });
  expect((await as('claude').write()).answer.hookSpecificOutput).toEqual({
    hookEventName: 'PreToolUse',
    permissionDecision: 'ask',
    permissionDecisionReason: 'Sure?',
  });
  expect((await as('codex').write()).denial).toMatch(/^Sure\? .*approval/);
  expect((await as('gemini').write()).denial).toMatch(/^Sure\? .*approval/);
  expect(decisions.map(({ code }) => code)).toEqual(['rule', 'ask_unsupported', 'ask_unsupported']);
});

test('an asked call closes its gates, since a person may approve it', async () => {
  const rules = [({ kind }) => (kind === 'write' ? { ask: 'Sure?' } : undefined)];
  const agent = (await guardedApp({ gates: [TESTS], rules })).as('claude');
  await agent.run('npm test');
  await agent.write();
  expect(await agent.mayRun('git push')).toBe(false);
});

test('a deny always has a reason', async () => {
  const agent = (await guardedApp({ rules: [() => ({ deny: ' ' })] })).as('codex');
  expect((await agent.write()).denial).toMatch(/\w/);
});

test.each([
  ['throws', () => JSON.parse('secret')],
  ['rejects', () => Promise.reject(new Error('secret'))],
  ['returns { allow: false }', () => ({ allow: false })],
  ['returns false', () => false],
])('a rule that %s denies, and only the log has its error', async (_, rule) => {
  const { as, warnings } = await guardedApp({ rules: [() => undefined, rule] });
  expect((await as('claude').write()).denial).toBe(
    "The server's rule 2 failed, so this call is denied.",
  );
  expect(warnings).toEqual(['rule_failed']);
});

test.each([
  ['throws', () => JSON.parse('secret')],
  ['is async', async () => true],
])('a predicate that %s denies', async (_, predicate) => {
  const { as, warnings } = await guardedApp({ gates: [{ ...PLAN, openedBy: [predicate] }] });
  expect((await as('claude').write()).denial).toContain("A gate's predicate");
  expect(warnings).toEqual(['matcher_failed']);
});

test('a late rule denies, its signal aborts, and no later rule runs', async () => {
  const { rule, reached } = holdingRule();
  const later = [];
  const rules = [rule, (call) => void later.push(call)];
  const agent = (await guardedApp({ rules, ruleTimeoutMs: 1 })).as('claude');
  expect((await agent.shell('git push')).denial).toContain('1 ms (ruleTimeoutMs)');

  const { call, release } = await reached;
  expect(call.signal.aborted).toBe(true);
  release();
  await agent.shell('ls');
  expect(later).toHaveLength(1);
});

test("a rule's signal aborts when the harness hangs up", async () => {
  const { rule, reached } = holdingRule();
  const { url } = await guardedApp({ rules: [rule], ruleTimeoutMs: 600_000 });
  const harness = new AbortController();
  const body = JSON.stringify({ session_id: 's1', tool: 'Bash', input: 'git push' });
  const sent = fetch(`${url}/check`, { method: 'POST', body, signal: harness.signal });
  const aborted = once((await reached).call.signal, 'abort');
  harness.abort();
  await expect(sent).rejects.toMatchObject({ name: 'AbortError' });
  await aborted;
});

test('a gate that closes while a rule waits denies the waiting call', async () => {
  const { rule, reached } = holdingRule();
  const agent = (await guardedApp({ gates: [TESTS], rules: [rule], ruleTimeoutMs: 600_000 })).as(
    'claude',
  );
  await agent.run('npm test');
  const push = agent.shell('git push');
  const { release } = await reached;
  await agent.write();
  release();
  expect((await push).denial).toContain('"tests" gate');
});

test('warns of a hook that waits no longer than the rules may take', async () => {
  const { as, warnings } = await guardedApp({ rules: [() => undefined] });
  await as('claude', { headers: { 'X-Hook-Timeout-Ms': '10000' } }).write();
  expect(warnings).toEqual([]);
  await as('claude', { headers: { 'X-Hook-Timeout-Ms': '5000' } }).write();
  expect(warnings).toEqual(['hook_timeout_too_short']);
});

test('an edit spends a mark that was made while its rule was waiting', async () => {
  const { as } = await guardedApp((registry) => ({
    gates: [TESTS],
    rules: [({ kind }) => (kind === 'write' ? registry.mark({ principal: 'ann' }, 'tests') : null)],
  }));
  const agent = as('claude', { user: 'ann' });
  expect(await agent.mayWrite()).toBe(true);
  expect(await agent.mayRun('git push')).toBe(false);
});
