import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { afterEach, expect, test } from '@jest/globals';
import { connect } from '../mcp/support/clients.js';
import { root } from '../support/package.js';

let child;

afterEach(() => child.kill());

test('the example serves the published "everything" server', async () => {
  child = spawn(process.execPath, ['--import', 'tsx', 'examples/everything.ts'], {
    cwd: root,
    env: { PORT: '0' },
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const [line] = await once(createInterface(child.stdout), 'line');
  const [url] = /http:\/\/127\.0\.0\.1:\d+\/mcp/.exec(line);
  const { client } = await connect('negotiating', url);

  const { content } = await client.callTool({ name: 'echo', arguments: { message: 'hello' } });
  expect(content[0].text).toBe('Echo: hello');

  const steps = [];
  await client.callTool(
    { name: 'trigger-long-running-operation', arguments: { duration: 0.1, steps: 2 } },
    { onprogress: ({ progress }) => steps.push(progress) },
  );
  expect(steps[0]).toBe(1);
}, 60_000);
