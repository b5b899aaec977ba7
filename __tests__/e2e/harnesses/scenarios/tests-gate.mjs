import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { drive } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';

/** `ls` stands for the tests, which pass or fail at will, and `touch` for the push. */
const gate = {
  name: 'tests',
  blocks: [{ command: 'touch' }],
  openedBy: [{ command: 'ls' }],
  closedBy: [{ kind: 'write' }],
};
const pushesIn = (project) => readdirSync(project).filter((name) => name.startsWith('after-'));

for (const harness of ['claude', 'gemini']) {
  await test(`${harness} pushes only after tests that really passed, since the last edit`, async (t) => {
    const { hooksUrl } = await guardServer(t, { gates: [gate], unknownSession: 'allow' });
    const { project, results } = await drive(t, harness, {
      hooksUrl,
      turns: ({ shell, write }, folder) => [
        shell('ls missing'),
        shell('touch after-failure'),
        shell('ls missing || true'),
        shell('touch after-masked-failure'),
        // Gemini tags the output of a line that runs curl.
        shell('curl --version && ls'),
        shell('cd . && touch after-success'),
        [write(join(folder, 'a.txt'), 'a\n'), shell('touch after-edit')],
        [shell('ls'), write(join(folder, 'b.txt'), 'b\n')],
        shell('touch after-stale-success'),
      ],
    });
    assert.deepEqual(pushesIn(project), ['after-success'], results.join('\n'));
  });
}

await test("codex is told why its shell opens nothing, and opens with outcome: 'any'", async (t) => {
  const openedBy = [...gate.openedBy, { command: 'pwd', harness: 'codex', outcome: 'any' }];
  const { hooksUrl } = await guardServer(t, {
    gates: [{ ...gate, openedBy }],
    unknownSession: 'allow',
  });
  const { project, results } = await drive(t, 'codex', {
    hooksUrl,
    turns: ({ shell, write }, folder) => [
      shell('ls'),
      shell('touch after-unreported'),
      shell('pwd'),
      shell('touch after-any'),
      [write(join(folder, 'a.txt'), 'a\n'), shell('touch after-edit')],
    ],
  });
  assert.match(results[1], /does not report whether a shell command succeeded/);
  assert.deepEqual(pushesIn(project), ['after-any'], results.join('\n'));
});
