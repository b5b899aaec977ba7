import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { afterEach, expect, test } from '@jest/globals';
import { connect } from '../mcp/support/clients.js';
import { open, textOf, toolCall } from '../mcp/support/wire.js';
import { root } from '../support/package.js';
import { until } from '../support/redis.js';

/** A stdio server that loads no SDK, and so starts quickly. Its tools answer with its process id. */
const STDIO_SERVER = `
  require('node:readline').createInterface(process.stdin).on('line', (line) => {
    const { id, method, params } = JSON.parse(line);
    const send = (message) => console.log(JSON.stringify({ jsonrpc: '2.0', ...message }));
    const serverInfo = { name: 'child', version: '1' };
    const hello = { protocolVersion: '2025-11-25', capabilities: { tools: {} }, serverInfo };
    const content = [{ type: 'text', text: String(process.pid) }];
    if (method === 'initialize') send({ id, result: hello });
    else if (params?.name === 'crash') process.exit(1);
    else if (params?.name === 'slow') setTimeout(() => send({ id, result: { content } }), 1000);
    else if (id) send({ id, result: { content } });
  });`;

let gateway;

afterEach(() => gateway.kill());

async function startGateway(...args) {
  const script = ['--import', 'tsx', 'examples/stdio-gateway.ts', process.execPath, ...args];
  const stdio = ['ignore', 'pipe', 'inherit'];
  gateway = spawn(process.execPath, script, { cwd: root, env: { PORT: '0' }, stdio });
  const [line] = await once(createInterface(gateway.stdout), 'line');
  return /http:\/\/127\.0\.0\.1:\d+\/mcp/.exec(line)[0];
}

function isRunning(pid) {
  try {
    return process.kill(Number(pid), 0);
  } catch {
    return false;
  }
}

test('serves the published "everything" server over its stdio', async () => {
  const url = await startGateway(
    'node_modules/@modelcontextprotocol/server-everything/dist/index.js',
  );
  const { client } = await connect('negotiating', url);
  const { content } = await client.callTool({ name: 'echo', arguments: { message: 'hello' } });
  expect(content[0].text).toBe('Echo: hello');
}, 60_000);

test('each session has one child, eight run at most, and one that is lost comes back', async () => {
  const url = await startGateway('-e', STDIO_SERVER);
  const [sessions, pids] = [[], []];
  for (let count = 0; count < 9; count += 1) {
    sessions.push(await open(url));
    pids.push(await sessions[count].call('pid'));
  }
  await until(() => !isRunning(pids[0]));
  expect(new Set(pids.filter(isRunning)).size).toBe(8);
  expect(await sessions[8].call('pid')).toBe(pids[8]);

  expect((await sessions[8].ask('tools/call', { name: 'crash' })).error).toBeDefined();
  for (const index of [8, 0]) expect(pids).not.toContain(await sessions[index].call('pid'));
}, 60_000);

test('at SIGTERM a running call is answered, and the process exits by itself', async () => {
  const session = await open(await startGateway('-e', STDIO_SERVER));
  const stream = await session.listen();
  const response = await session.send(toolCall('slow'));
  const exited = once(gateway, 'exit');
  gateway.kill('SIGTERM');
  const pid = await textOf(response);
  expect([await stream.rest(), await exited, isRunning(pid)]).toEqual([[], [0, null], false]);
}, 60_000);
