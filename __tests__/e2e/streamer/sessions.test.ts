import { expect, test } from '@jest/globals';
import { startStreamer } from './start-streamer.js';
import { isRunning } from './streamer-process.js';

test('sessions are created once per key, listed, read and deleted', async () => {
  const { call } = await startStreamer();
  const create = () => call('POST', '/api/sessions', {}, { 'idempotency-key': 'one' });
  const [first, second] = await Promise.all([create(), create()]);
  expect(first).toMatchObject({ status: 201, body: second.body });

  const path = `/api/sessions/${first.body.id}`;
  const shown = { id: first.body.id, state: 'idle', turns: 0, createdAt: expect.any(String) };
  expect((await call('GET', '/api/sessions')).body).toEqual({
    agent: 'demo',
    maxSessions: 8,
    sessions: [shown],
  });
  expect((await call('GET', path)).body).toEqual(shown);
  expect((await call('DELETE', path)).status).toBe(204);
  expect((await call('GET', path)).body.code).toBe('session_not_found');
});

test('a bad request is refused with its cause', async () => {
  const { call, newSession } = await startStreamer();
  const { path } = await newSession();
  for (const [route, body, status, cause] of [
    ['/api/sessions', { command: 'ls', cwd: '/' }, 400, /"command", "cwd"/],
    [`${path}/input`, undefined, 400, /expected/],
    [`${path}/input`, { input: ' \n' }, 400, /some text/],
    [`${path}/input`, '{"input":', 400, /JSON/],
    [`${path}/input`, { input: 'x'.repeat(300_000) }, 413, /too large/],
    [`${path}/approvals/one`, { approve: 'false' }, 400, /boolean/],
    ['/api/sessions/%E0/input', { input: 'Hello' }, 400, /decode/],
    ['/api/sessions/__proto__/input', { input: 'Hello' }, 404, /no such session/],
    ['/nowhere', {}, 404, /no such route/],
  ]) {
    const detail = expect.stringMatching(cause);
    expect(await call('POST', route, body)).toMatchObject({ status, body: { detail } });
  }
});

test('input during a turn gets a 409 that is not remembered, and interrupt ends the turn', async () => {
  const { call, newSession } = await startStreamer();
  const { path, send, events } = await newSession();
  await send('run');
  await events.next('approval');
  expect(await send('A note', 'one')).toMatchObject({
    status: 409,
    body: { code: 'turn_in_progress' },
  });

  expect((await call('POST', `${path}/interrupt`)).body).toEqual({ stopped: true });
  expect(await events.next('settled')).toMatchObject({ outcome: 'withdrawn' });
  await events.next('done');
  expect(await send('A note', 'one')).toMatchObject({ status: 202, body: { turn: 2 } });
});

test('a viewer that drops and resumes sees what one that stayed saw', async () => {
  const { send, view, events } = await (await startStreamer()).newSession();
  await send('count');
  await events.next('text');
  events.leave();
  const before = [...events.all];

  const [resumed, whole] = [await view({ 'last-event-id': before.at(-1).id }), await view()];
  await Promise.all([resumed.next('done'), whole.next('done')]);
  expect([...before, ...resumed.all]).toEqual(whole.all);
  expect(whole.named('text').at(-1)).toEqual({ text: '10' });
});

test('a crash ends the stream and frees the slot, and a retry still gets its answer', async () => {
  const { call, newSession } = await startStreamer({ MAX_SESSIONS: '1' });
  const { path, send, events } = await newSession();
  expect((await call('POST', '/api/sessions')).body.code).toBe('too_many_sessions');

  expect((await send('crash', 'one')).status).toBe(202);
  const ending = { reason: 'crashed', detail: 'The agent exited with code 1.' };
  expect(await events.next('end')).toEqual(ending);
  expect(await send('crash', 'one')).toMatchObject({ status: 202, body: { turn: 1 } });
  expect((await send('crash', 'two')).status).toBe(410);
  expect((await call('GET', path)).body.state).toBe('ended');
  expect((await call('POST', '/api/sessions')).status).toBe(201);
});

test('idle children are reaped, and only the last twenty stay listed', async () => {
  const { call, newSession } = await startStreamer({ IDLE_MS: '1' });
  const ids = [];
  while (ids.length < 22) {
    const { id, events } = await newSession();
    expect(await events.next('end')).toMatchObject({ reason: 'idle' });
    ids.push(id);
  }
  const { sessions } = (await call('GET', '/api/sessions')).body;
  expect(sessions.map(({ id }) => id)).toEqual(ids.slice(2));
});

test.each(['SIGINT', 'SIGTERM'])('%s to npm start ends each stream and child', async (signal) => {
  const { server, closed, newSession } = await startStreamer(
    { DRAIN_MS: '500' },
    { command: ['npm', 'start'] },
  );
  const [waiting, idle] = [await newSession(), await newSession()];
  await waiting.send('run');
  await waiting.events.next('approval');
  const pids = [waiting.child().pid, idle.child().pid];
  expect(pids.filter(isRunning)).toEqual(pids);

  server.kill(signal);
  expect(await waiting.events.next('end')).toMatchObject({ reason: 'shutdown' });
  expect(await closed).toEqual([0, null]);
  expect(pids.filter(isRunning)).toEqual([]);
});

test('SIGTERM refuses new work, and lets a running turn finish with its hooks and tools', async () => {
  const { server, closed, call, newSession } = await startStreamer();
  const [waiting, working] = [await newSession(), await newSession()];
  await waiting.send('run');
  const { id } = await waiting.events.next('approval');
  await working.send('A note');
  server.kill();
  while ((await call('GET', '/healthz')).status === 200);

  expect((await call('POST', '/api/sessions')).body.code).toBe('shutting_down');
  await working.events.next('done');
  expect(working.events.calls().map(({ ok }) => ok)).toEqual([false, true, true]);
  expect((await working.send('Another')).body.code).toBe('shutting_down');
  await call('POST', `${waiting.path}/approvals/${id}`, { approve: true });
  expect(await waiting.events.next('end')).toMatchObject({ reason: 'shutdown' });
  expect(waiting.events.calls()).toMatchObject([{ ok: true }]);
  expect(await closed).toEqual([0, null]);
});

test('an agent that ignores an interrupt is ended', async () => {
  const { call, newSession } = await startStreamer();
  const { path, send, events, child } = await newSession();
  await send('run');
  await events.next('approval');
  process.kill(child().pid, 'SIGSTOP');
  await call('POST', `${path}/interrupt`);
  expect(await events.next('end')).toMatchObject({ reason: 'unresponsive' });
});

test('a bad setting stops the server and is named', async () => {
  await expect(startStreamer({ TOKEN: 'short' })).rejects.toThrow(/16 or more[^]*TOKEN/);
});
