import { expect, test } from '@jest/globals';
import express from 'express';
import { floodGuard, harnessGuard } from 'sessionward';
import { testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';
import { playHarness, TESTS } from './guarded-app.js';

const caller = { session: 's1' };
const shell = (command, callId) => ({ tool: 'bash', input: { command }, callId });

function setUp(options = () => ({})) {
  const context = testRegistry();
  const { registry } = context;
  return { ...context, guard: harnessGuard({ registry, gates: [TESTS], ...options(registry) }) };
}

test('check and report hold a gate with no server', async () => {
  const { check, report } = setUp(() => ({ unknownSession: 'allow' })).guard;
  expect(await check(caller, shell('git push'))).toMatchObject({ allow: false, hint: TESTS.hint });
  await check(caller, shell('npm test', 'a'));
  await check(caller, shell('ls', 'b'));
  await report(caller, { ...shell('npm test', 'a'), outcome: 'success' });
  expect(await check(caller, shell('git push'))).toEqual({ allow: true });
  expect((await check({ ...caller, principal: 'bob' }, shell('git push'))).allow).toBe(false);
});

test('they share their sessions with the routes', async () => {
  const { guard } = setUp();
  const agent = playHarness(await serve(express().use(guard)));
  await agent.run('npm test');
  await guard.check(caller, { tool: 'edit', input: { path: 'a' } });
  expect(await agent.mayRun('git push')).toBe(false);
});

test('check charges the budget, and waits for the rules', async () => {
  const { guard } = setUp((registry) => ({
    flood: floodGuard({ registry, blockAfter: 1 }),
    rules: [async () => ({ deny: 'No.' })],
  }));
  expect((await guard.check(caller, shell('ls'))).reason).toBe('No.');
  expect((await guard.check(caller, shell('ls'))).reason).toContain('Too many calls');
});

test('check denies what it cannot judge, and report rejects it', async () => {
  const { guard } = setUp();
  expect(await guard.check({}, shell('ls'))).toEqual({
    allow: false,
    reason: expect.stringContaining('The caller has no "session"'),
  });
  expect((await guard.check(caller, undefined)).allow).toBe(false);
  await expect(guard.report(caller, { tool: 'bash', outcome: 'fine' })).rejects.toMatchObject({
    code: 'malformed_event',
    message: expect.stringContaining('"outcome"'),
  });
});
