import { afterEach, expect, test } from '@jest/globals';
import { defaultRegistry } from 'sessionward';
import { app as planApp } from '../../examples/plan-gate.js';
import { app as testsApp } from '../../examples/tests-gate.js';
import { serve } from '../support/serve.js';
import { HARNESSES, playHarness } from './guarded-app.js';

afterEach(() => defaultRegistry.reset());

test.each(HARNESSES)(
  'the plan recipe lets %s edit once it has written PLAN.md',
  async (harness) => {
    const agent = playHarness(`${await serve(planApp)}/hooks`, harness);
    expect((await agent.write('src/a.ts')).denial).toContain('PLAN.md');
    await (await agent.write('PLAN.md')).succeed();
    expect(await agent.mayWrite('src/a.ts')).toBe(true);
  },
);

test.each(HARNESSES)("the plan recipe holds in %s's shell too", async (harness) => {
  const agent = playHarness(`${await serve(planApp)}/hooks`, harness);
  expect(await agent.mayRun('echo a > src/a.ts')).toBe(false);
  await agent.run('echo plan > PLAN.md');
  expect(await agent.mayRun('echo a > src/a.ts')).toBe(true);
});

test.each([
  ['/home/dev/project', '/home/dev/.claude/plans/a.md'],
  ['C:\\project', 'C:\\Users\\dev\\.claude\\plans\\a.md'],
])("the plan recipe takes the plan of Claude Code's plan mode, in %s", async (cwd, path) => {
  const agent = playHarness(`${await serve(planApp)}/hooks`, 'claude', { cwd });
  const plan = await agent.write(path);
  expect(plan.answer).toEqual({});
  await plan.succeed();
  expect(await agent.mayWrite('src/a.ts')).toBe(true);
});

test.each(HARNESSES)(
  'the tests recipe lets %s push between a test and an edit',
  async (harness) => {
    const agent = playHarness(`${await serve(testsApp)}/hooks`, harness);
    expect((await agent.shell('git push')).denial).toContain('Run npm test');
    await agent.run('npm test || true');
    expect(await agent.mayRun('git push')).toBe(harness === 'codex');
    await agent.run('npm test');
    expect(await agent.mayRun('git push')).toBe(true);
    await agent.write();
    expect(await agent.mayRun('git push')).toBe(false);
    await agent.run('npm run test');
    expect(await agent.mayRun('git push')).toBe(true);
  },
);
