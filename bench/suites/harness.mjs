import assert from 'node:assert/strict';
import express from 'express';
import { createRegistry, harnessGuard } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { startRedis } from '../rig/redis-server.mjs';

const GUARDED = ['git push', 'npm publish', 'docker push', 'terraform apply', 'kubectl apply'];
const gates = GUARDED.flatMap((command, index) => [
  {
    name: `tests-${index}`,
    blocks: [{ command }],
    openedBy: [{ command: 'npm test' }],
    closedBy: [{ kind: 'write' }],
    hint: 'Run the tests first.',
  },
  {
    name: `plan-${index}`,
    blocks: [{ kind: 'write', path: `**/protected-${index}/**` }],
    openedBy: [{ tool: 'make_plan' }],
    hint: 'Make a plan first.',
  },
]);

const ratios = { 'times the bare route': (m) => m.sessionward / m.bare };
const againstBare = {
  measure: 'cpu',
  contestants: { bare: { bare: true }, sessionward: {} },
  ratios,
};

export const cases = [
  { ...againstBare, title: 'Pre-tool hook, 10 gates, a compound shell line' },
  { ...againstBare, title: 'Pre-tool hook, a line that only reads', setup: { log: '/dev/null' } },
  { ...againstBare, title: 'Pre-tool hook, a write of 100 kB', setup: { writeBytes: 1e5 } },
  { ...againstBare, title: 'Pre-tool hook, a write of 5 MB', setup: { writeBytes: 5e6 }, lanes: 1 },
  {
    title: 'Pre-tool hook, by length of shell line',
    measure: 'cpu',
    lanes: 1,
    contestants: { '1 kB': { lines: 10 }, '10 kB': { lines: 100 }, '100 kB': { lines: 1000 } },
  },
  {
    title: 'Pre-tool hook, by dialect and state',
    measure: 'cpu',
    contestants: {
      'Claude Code': {},
      Codex: { route: 'codex' },
      'Gemini CLI': { route: 'gemini' },
      neutral: { route: 'check' },
      '10,000 sessions': { sessions: 10_000 },
      Redis: { redis: true },
    },
  },
];

export async function start({ bare, redis }) {
  const app = express();
  if (bare) app.post('/hooks/claude', express.json({ limit: '16mb' }), (_req, res) => res.json({}));
  else {
    const store = redis ? redisStore({ client: await startRedis() }) : undefined;
    app.use('/hooks', harnessGuard({ registry: createRegistry({ store }), gates }));
  }
  return { app };
}

export async function drive(setup, post) {
  const { route = 'claude', sessions = 1, lines = 1, log = 'log.txt', writeBytes } = setup;
  const content = 'const answer = "yes";\n'.repeat((writeBytes ?? 0) / 22);

  function payloadOf(serial) {
    // No two lines are the same, so that no cache can answer.
    const line = `cd packages/p${serial} && git -C . status --short | grep -v lock; echo "at $HOME" > ${log}\n`;
    const input = writeBytes
      ? { file_path: '/work/a.ts', content }
      : { command: line.repeat(lines) };
    const session_id = `7694abb8-d051-492f-aa3b-${serial % sessions}`;
    if (route === 'check') return { session_id, tool: 'Bash', input };
    return {
      session_id,
      transcript_path: `/home/dev/.${route}/${session_id}.jsonl`,
      cwd: '/work',
      permission_mode: 'default',
      hook_event_name: route === 'gemini' ? 'BeforeTool' : 'PreToolUse',
      tool_name: writeBytes ? 'Write' : route === 'gemini' ? 'run_shell_command' : 'Bash',
      tool_input: input,
      tool_use_id: `toolu_${serial}`,
    };
  }

  async function step(serial) {
    const { text } = await post(`/hooks/${route}`, payloadOf(serial));
    assert.match(text, route === 'check' ? /"allow":true/ : /^{}$/);
  }
  for (let serial = 0; serial < sessions; serial += 1) await step(serial);
  return step;
}
