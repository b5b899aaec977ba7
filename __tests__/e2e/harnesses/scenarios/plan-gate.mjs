import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { drive, HARNESSES } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';

const HINT = 'Write PLAN.md before you edit';
const gates = [
  {
    name: 'plan',
    blocks: [{ kind: 'write' }],
    openedBy: [{ kind: 'write', path: 'PLAN.md' }],
    hint: HINT,
  },
];
/** A harness that pasted it into a command would break on it, or run it. */
const TOKEN = `a'b"c$(touch injected)`;
/** Its post-tool event is above Express's default limit. */
const CONTENT = `${'word '.repeat(20)}end\n`.repeat(1000);

for (const harness of HARNESSES) {
  await test(`${harness} cannot write until it has read the hint and planned`, async (t) => {
    const verifyToken = (token) => (token === TOKEN ? { principal: 'ann' } : null);
    const { hooksUrl, registry } = await guardServer(t, { gates, verifyToken });

    const { results, project } = await drive(t, harness, {
      hooksUrl,
      token: TOKEN,
      turns: ({ write }, folder) => [
        write(join(folder, 'early.txt'), 'early\n'),
        write(join(folder, 'PLAN.md'), 'The plan.\n'),
        write(join(folder, 'late.txt'), CONTENT),
      ],
    });

    assert.ok(results[0].includes(HINT), results[0]);
    assert.equal(existsSync(join(project, 'early.txt')), false);
    assert.ok(existsSync(join(project, 'late.txt')), results.join('\n'));
    assert.ok(readFileSync(join(project, 'late.txt'), 'utf8') === CONTENT);
    assert.equal(existsSync(join(project, 'injected')), false);

    const { sessions } = (await registry.snapshot()).harness;
    assert.equal(sessions.length, 1);
    const [{ owner, cwd, openGates, blockCount, endedAt }] = sessions;
    assert.deepEqual(
      [owner, cwd, openGates[0].name, blockCount],
      ['principal:ann', project, 'plan', 1],
    );
    // OpenCode has no event for that.
    assert.ok(endedAt || harness === 'opencode', 'the end of the session was not reported');
  });
}
