import { expect, test } from '@jest/globals';
import request from 'supertest';
import { guardedApp, PLAN, TESTS } from './guarded-app.js';

async function setUp(gates) {
  const app = await guardedApp({ gates });
  const post = (route, fields) =>
    request(app.url)
      .post(route)
      .send({ session_id: 's1', ...fields });
  const check = async (tool, input, fields) =>
    (await post('/check', { tool, input, ...fields }).expect(200)).body;
  return { ...app, post, check };
}

test("know the three harnesses' tool names, and open on a reported success", async () => {
  const { post, check } = await setUp([PLAN]);
  for (const tool of ['Edit', 'apply_patch', 'write_file', 'write']) {
    const reason = `The "plan" gate blocks this call. It matched the ${tool} tool.`;
    expect(await check(tool)).toEqual({ allow: false, reason, hint: PLAN.hint });
  }
  for (const outcome of ['failure', 'unknown', undefined]) {
    await post('/post-tool', { tool: 'plan', outcome }).expect(200, {});
    expect((await check('Edit')).allow).toBe(false);
  }
  await post('/post-tool', { tool: 'mcp__brain__plan', outcome: 'Success' }).expect(200, {});
  expect(await check('Edit')).toEqual({ allow: true });
});

test('GET /check takes its input as JSON in the query', async () => {
  const { url } = await setUp([TESTS]);
  const check = async (input) =>
    (await request(url).get('/check').query({ session_id: 's1', tool: 'Bash', input }).expect(200))
      .body;
  expect(await check('{"command":"ls"}')).toEqual({ allow: true });
  expect(await check('{"command":"git push"}')).toMatchObject({ allow: false, hint: TESTS.hint });
  expect((await check('{')).reason).toContain('"input" is not valid JSON');
});

test('a call that hides its command or its path is taken for a blocked one', async () => {
  const { check } = await setUp([{ name: 'g', blocks: [{ command: 'git push' }, { path: 'a' }] }]);
  const allowed = [await check('Bash'), await check('Write', {}), await check('Read')];
  expect(allowed.map(({ allow }) => allow)).toEqual([false, false, true]);
});

test('later calls have the harness and cwd that /session-start named', async () => {
  const { post, check } = await setUp([
    { name: 'g', blocks: [{ harness: 'aider', path: '/p/a' }] },
  ]);
  await post('/session-start', { harness: 'Aider', cwd: '/p' }).expect(200, {});
  expect((await check('Write', { path: 'a' })).allow).toBe(false);
  expect((await check('Write', { path: 'b' })).allow).toBe(true);
});

test("/post-tool ends its tool's latest check, or the one with its call_id", async () => {
  const { post, check } = await setUp([TESTS]);
  const succeed = (fields) => post('/post-tool', { tool: 'Bash', outcome: 'success', ...fields });
  await check('Bash', { command: 'npm test' });
  await check('Bash', { command: 'ls' });
  await succeed();
  expect((await check('Bash', { command: 'git push' })).allow).toBe(false);

  await check('Bash', { command: 'npm test' });
  await succeed();
  expect((await check('Bash', { command: 'git push' })).allow).toBe(true);

  await check('Edit');
  await check('Bash', { command: 'npm test' }, { call_id: 1 });
  await check('Bash', { command: 'ls' }, { call_id: 2 });
  await succeed({ call_id: 1 });
  expect((await check('Bash', { command: 'git push' })).allow).toBe(true);
});

test('a malformed event on which no tool waits gets a 400 that names the field', async () => {
  const { post } = await setUp([]);
  const { body } = await post('/post-tool', { tool: 'x', outcome: 'fine' }).expect(400);
  expect(body).toMatchObject({
    code: 'malformed_event',
    detail: expect.stringContaining('"outcome"'),
  });
  await post('/session-start', { session_id: null }).expect(400);
});
