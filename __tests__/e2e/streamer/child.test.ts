import { expect, test } from '@jest/globals';
import { startChild } from '../../../examples/streamer/child.js';
import { outputsOf } from '../../../examples/streamer/stream-json.js';
import { isRunning } from './streamer-process.js';

function start(script, onLine = () => {}) {
  const lines = [];
  const launch = { command: process.execPath, args: ['-e', script], cwd: __dirname, env: {} };
  const child = startChild(launch, (line) => {
    lines.push(line);
    onLine();
  });
  return { child, lines };
}

const startStubborn = `require('child_process').spawn(process.execPath, ['-e',
  'process.on("SIGTERM", () => {}); console.log(process.pid); setTimeout(() => {}, 200_000)'
], { stdio: 'inherit' });`;

test('a character split between two chunks arrives whole, as does an unended line', async () => {
  const { child, lines } = start(
    `const bytes = Buffer.from('first\\n🌍');
     process.stdout.write(bytes.subarray(0, -2));
     process.stdin.once('data', () => process.stdout.write(bytes.subarray(-2), process.exit));`,
    () => child.write({}),
  );
  await child.closed;
  expect(lines).toEqual(['first', '🌍']);
});

test('a long line is cut, and the next is unharmed', async () => {
  const { child, lines } = start(`console.log('x'.repeat(20e6) + '\\nnext')`);
  await child.closed;
  expect(lines.map((line) => line.length)).toEqual([4 * 2 ** 20, 4]);
});

test('stop kills a child and a grandchild that ignore SIGTERM', async () => {
  const script = `process.on('SIGTERM', () => {}); ${startStubborn}`;
  const { child, lines } = start(script, () => child.stop());
  expect(await child.closed).toBe('exited with SIGKILL');
  expect(lines.map(isRunning)).toEqual([false]);
});

test('a child that exits takes its own children with it', async () => {
  const script = `${startStubborn} process.stdin.once('data', () => process.exit(3));`;
  const { child, lines } = start(script, () => child.write({}));
  expect(await child.closed).toBe('exited with code 3');
  expect(lines.map(isRunning)).toEqual([false]);
});

test('a missing program is reported', async () => {
  const child = startChild({ command: './missing', args: [], cwd: __dirname, env: {} }, () => {});
  child.write({});
  expect(await child.closed).toMatch(/could not start.*ENOENT/);
});

test('output outside the protocol is shown as a log, and unknown messages are skipped', () => {
  expect(outputsOf('Warning: no key')).toEqual([{ event: 'log', text: 'Warning: no key' }]);
  expect(outputsOf('null')).toEqual([{ event: 'log', text: 'null' }]);
  expect(outputsOf('{"type":"system","message":"hello"}')).toEqual([]);
  const content = [{ type: 'thinking' }, { type: 'text', text: 'Hello' }];
  expect(outputsOf(JSON.stringify({ type: 'assistant', message: { content } }))).toEqual([
    { event: 'text', text: 'Hello' },
  ]);
});
