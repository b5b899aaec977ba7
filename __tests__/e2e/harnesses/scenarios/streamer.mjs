import assert from 'node:assert/strict';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { require } from 'tsx/cjs/api';
import { claude } from '../drivers/claude.mjs';
import { put } from '../drivers/files.mjs';
import { sandbox } from '../sandbox.mjs';
import { scriptedModel } from '../scripted-model.mjs';

const { isRunning, spawnStreamer } = require('../../streamer/streamer-process.ts', import.meta.url);
const { shell, write, subagent } = claude.tools;
const mcp = (tool, input) => ({ name: `mcp__streamer__${tool}`, input });

await test('the streamer drives Claude Code', { timeout: 300_000 }, async (t) => {
  const { home, project, env } = sandbox('claude');
  const [note, outside] = [join(project, 'note.md'), join(home, 'outside.md')];
  writeFileSync(outside, 'Private.');
  // If Claude Code read these, no hook would run.
  const ownSettings = [home, project].map((folder) => join(folder, '.claude/settings.json'));
  for (const file of ownSettings) put(file, { disableAllHooks: true });
  const settingsBefore = ownSettings.map((file) => readFileSync(file, 'utf8'));

  const { url: modelUrl, conversations } = await scriptedModel(t, {
    'Write a note.': [
      write(note, 'Early'),
      mcp('make_plan', { steps: ['Write'] }),
      write(note, 'Hi'),
    ],
    'Leave the workspace.': [
      { name: 'Read', input: { file_path: outside } },
      write(join(home, 'new.md'), 'Hi'),
    ],
    'Run two commands.': [shell('touch denied'), shell('touch approved')],
    'Run one more.': [shell('touch interrupted')],
    'Delegate.': [...subagent('Loop.'), ...subagent('Search once.')],
    'Loop.': [Array.from({ length: 61 }, (_, index) => mcp('search', { query: `q${index}` }))],
    'Search once.': [mcp('search', { query: 'plan' })],
  });
  const { call, newSession, server, closed } = await spawnStreamer({
    cwd: join(import.meta.dirname, '../../../..'),
    env: { ...env, ...claude.variables(modelUrl), AGENT: 'claude', WORKSPACE: project },
    after: (stop) => t.after(stop),
  });
  const { path, send, events, child } = await newSession();
  const ended = events.next('end');
  const failed = ended.then(() => assert.fail(JSON.stringify(events.all, null, 1)));
  const next = (name) => Promise.race([events.next(name), failed]);

  /** Runs one turn, and gives the tool calls that the stream showed of it. */
  async function turn(prompt, meanwhile) {
    const before = events.calls().length;
    await Promise.all([send(prompt, prompt), send(prompt, prompt)]);
    await meanwhile?.();
    await next('done');
    return events.calls().slice(before);
  }
  const outcomes = (calls) => calls.map(({ ok }) => ok);

  await t.test('a prompt sent twice runs once, and its write waits for a plan', async () => {
    assert.deepEqual(outcomes(await turn('Write a note.')), [false, true, true]);
    const { requests, results } = conversations['Write a note.'];
    assert.equal(requests, 4);
    assert.match(results[0], /Call make_plan before you edit/);
    assert.equal(readFileSync(note, 'utf8'), 'Hi');
    assert.deepEqual(events.named('text'), [{ text: 'Done.' }]);
  });

  await t.test('files outside the workspace are out of reach', async () => {
    const calls = await turn('Leave the workspace.');
    assert.deepEqual(outcomes(calls), [false, false]);
    for (const { text } of calls) assert.match(text, /permission.*denied/is);
    assert.ok(!existsSync(join(home, 'new.md')));
  });

  await t.test('a command runs only if it is approved, and a turn can be interrupted', async () => {
    await turn('Run two commands.', async () => {
      for (const approve of [false, true]) {
        await call('POST', `${path}/approvals/${(await next('approval')).id}`, { approve });
      }
    });
    await turn('Run one more.', async () => {
      await next('approval');
      await call('POST', `${path}/interrupt`);
    });
    const made = ['denied', 'approved', 'interrupted'].filter((name) =>
      existsSync(join(project, name)),
    );
    assert.deepEqual(made, ['approved']);
  });

  await t.test('a looping subagent is blocked, and the next is served', async () => {
    const searches = (await turn('Delegate.')).filter(({ parent }) => parent);
    assert.deepEqual(outcomes(searches), [...Array(60).fill(true), false, true]);
  });

  await t.test("shutdown ends the child, and the user's settings are as they were", async () => {
    const { pid } = child();
    server.kill();
    await closed;
    assert.equal((await ended).reason, 'shutdown');
    assert.ok(!isRunning(pid));
    assert.deepEqual(
      ownSettings.map((file) => readFileSync(file, 'utf8')),
      settingsBefore,
    );
  });
});
