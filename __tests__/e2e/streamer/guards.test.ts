import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { startStreamer } from './start-streamer.js';

test('npm start serves a session through the guards', async () => {
  const { url, workspace, newSession } = await startStreamer({}, { command: ['npm', 'start'] });
  expect(url).toMatch(/^http:\/\/127\.0\.0\.1:\d+$/);
  const { send, events } = await newSession();

  // A prompt sent twice reaches the child once.
  const answers = await Promise.all([send('Привет 🌍', 'one'), send('Привет 🌍', 'one')]);
  await events.next('done');
  answers.push(await send('Привет 🌍', 'one'));
  for (const answer of answers) expect(answer).toMatchObject({ status: 202, body: { turn: 1 } });
  expect(answers.filter(({ headers }) => headers.has('idempotent-replayed'))).toHaveLength(2);

  // The write is denied, the agent calls the MCP tool, and the write passes.
  expect(events.calls()).toMatchObject([
    { name: 'Write', ok: false, text: expect.stringContaining('Call make_plan before you edit.') },
    { name: 'mcp__streamer__make_plan', ok: true, text: 'The user can see your plan.' },
    { name: 'Write', ok: true },
  ]);
  const notes = readdirSync(workspace).map((file) => readFileSync(join(workspace, file), 'utf8'));
  expect(notes).toEqual(['Привет 🌍']);

  // A looping subagent is blocked while its sibling is served.
  await send('flood', 'two');
  await events.next('done');
  const calls = events.calls();
  const callsOf = (name) => {
    const { id } = calls.find(({ input }) => input === name);
    return calls.filter(({ parent }) => parent === id);
  };
  const [looper, sibling] = [callsOf('looper'), callsOf('sibling')];
  expect(looper.map(({ ok }) => ok)).toEqual([...Array(60).fill(true), false]);
  expect(looper[19].text).toMatch(/^2 of 2 results/);
  expect(looper[20].text).toMatch(/^1 of 2 results/);
  expect(looper[60].text).toContain('Too many calls');
  expect(sibling.map(({ ok }) => ok)).toEqual([true, true]);
  expect(calls.indexOf(sibling[1])).toBeGreaterThan(calls.indexOf(looper[60]));

  expect(events.named('text').map(({ text }) => text)).toEqual([
    'This is prompt 1 to reach me. I am a script, not a model.',
    'This is prompt 2 to reach me. I am a script, not a model.',
  ]);
  expect(new Set(events.named('decision').map(({ part, action }) => `${part} ${action}`))).toEqual(
    new Set([
      'idempotency replay',
      'harness deny',
      'harness allow',
      'flood soft-cap',
      'flood refuse',
    ]),
  );
});

test("one session's plan does not open another's gate", async () => {
  const { newSession } = await startStreamer();
  for (const { send, events } of [await newSession(), await newSession()]) {
    await send('A note');
    await events.next('done');
    expect(events.calls().map(({ ok }) => ok)).toEqual([false, true, true]);
  }
});

test('a command runs only once a person approves it', async () => {
  const { call, newSession } = await startStreamer();
  const { path, send, events } = await newSession();

  for (const approve of [false, true]) {
    await send('run');
    const approval = await events.next('approval');
    expect(approval.command).toBe('node --version');
    expect((await call('GET', `${path}/approvals`)).body).toEqual({ approvals: [approval] });
    const answer = () => call('POST', `${path}/approvals/${approval.id}`, { approve });
    expect((await answer()).status).toBe(204);
    expect((await answer()).body.code).toBe('approval_not_found');
    await events.next('done');
  }
  expect(events.calls()).toMatchObject([
    { ok: false, text: expect.stringContaining('denied') },
    { ok: true, text: expect.stringMatching(/^v\d+/) },
  ]);
});

test('a command that nobody answers is denied', async () => {
  const { newSession } = await startStreamer({ APPROVAL_MS: '1' });
  const { send, events } = await newSession();
  await send('run');
  expect(await events.next('settled')).toMatchObject({ outcome: 'expired' });
  expect(await events.next('result')).toMatchObject({ ok: false });
});

test('commands too long to show, or too many at once, are denied without a card', async () => {
  const { call, newSession } = await startStreamer();
  const { path, events } = await newSession();
  const check = async (command) => {
    const body = { session_id: 'one', tool: 'Bash', input: { command } };
    return (await call('POST', `${path}/hooks/check`, body)).body;
  };
  const denial = (text) => ({ allow: false, reason: expect.stringContaining(text) });

  expect(await check('x'.repeat(16_001))).toMatchObject(denial('too long'));
  const waiting = Array.from({ length: 16 }, () => check('ls'));
  await Promise.all(waiting.map(() => events.next('approval')));
  expect(await check('ls')).toMatchObject(denial('too many'));

  await call('DELETE', path);
  for (const answer of await Promise.all(waiting)) expect(answer).toMatchObject({ allow: false });
});
