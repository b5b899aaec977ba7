import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { floodGuard } from '../../../../dist/index.js';
import { drive, HARNESSES } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';

for (const harness of HARNESSES) {
  await test(`${harness}, headless, obeys an ask, reads the nudge and is blocked by a flood`, async (t) => {
    const { hooksUrl } = await guardServer(t, (registry) => ({
      rules: [({ input }) => (input.command === 'touch asked' ? { ask: 'May I?' } : undefined)],
      flood: floodGuard({ registry, softCapAfter: 1, blockAfter: 2, windowMs: 600_000 }),
    }));
    const names = ['asked', 'nudged', 'flooded'];
    const { project, request, results } = await drive(t, harness, {
      hooksUrl,
      turns: ({ shell }) => names.map((name) => shell(`touch ${name}`)),
    });
    assert.deepEqual(
      names.filter((name) => existsSync(join(project, name))),
      ['nudged'],
    );
    assert.ok(request.includes('You have made 2 of the 2 calls'), 'the model saw no nudge');
    assert.match(results[2], /Too many calls/);
  });
}
