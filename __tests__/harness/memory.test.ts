import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { root, run } from '../support/package.js';

test('a session keeps none of the URL or body that began it', async () => {
  const script = join(__dirname, 'weigh-sessions.ts');
  const bytesEach = await run(root, process.execPath, '--expose-gc', '--import=tsx', script);
  expect(Number(bytesEach)).toBeLessThan(6000);
}, 120_000);
