// Usage: node --import tsx __tests__/e2e/redis/format/write-fixture.ts
// Run it only for a format version that is not released yet. A released fixture never changes.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { connect } from '../../../support/redis-clients.js';
import { startRedis } from '../../../support/redis-server.js';
import { dump, serveOn } from './dump.js';

const accept = 'application/json, text/event-stream';

async function openSession({ post }) {
  const clientInfo = { name: 'old client', version: '1' };
  const params = { protocolVersion: '2025-11-25', capabilities: {}, clientInfo };
  const initialize = { jsonrpc: '2.0', id: 0, method: 'initialize', params };
  const opened = await post('/mcp', initialize, { accept, 'x-session-id': 's' });
  const headers = { accept, 'mcp-session-id': opened.headers['mcp-session-id'] };
  await post('/mcp', { jsonrpc: '2.0', method: 'notifications/initialized' }, headers);
  await post(
    '/mcp',
    { jsonrpc: '2.0', id: 1, method: 'logging/setLevel', params: { level: 'error' } },
    headers,
  );
  return headers['mcp-session-id'];
}

async function useEachPart(app) {
  await app.prompt('key', { text: 'héllo' });
  const byApiKey = { 'x-test-login': '', 'x-api-key': 'not a secret', 'idempotency-key': 'key' };
  await app.post('/sessions/s/input', {}, byApiKey);

  for (const agent of ['agent', 'agent', 'sibling']) await app.search(agent);

  await app.hook('session-start', { harness: 'old harness', cwd: '/project' });
  await app.hook('check', { tool: 'make_plan' });
  await app.hook('post-tool', { tool: 'make_plan', outcome: 'success' });
  await app.post('/mark', {}, { 'x-test-login': 'bob' });
  const call = { hook_event_name: 'PreToolUse', tool_name: 'mcp__app__whoami', tool_input: {} };
  await app.hook('claude', { ...call, agent_id: 'subagent', tool_use_id: 'call' });

  const [open, deleted] = [await openSession(app), await openSession(app)];
  await app.send('/mcp', { method: 'DELETE', headers: { 'mcp-session-id': deleted } });
  return { open, deleted };
}

async function main() {
  const server = await startRedis();
  const { client, disconnect } = await connect('ioredis', server);
  const app = await serveOn(client, 'old release');
  try {
    const mcpSessions = await useEachPart(app);
    const { dumpedAt, keys } = await dump(client);
    const [, version] = /:v(\d+):/.exec(keys[0].key);
    const json = JSON.stringify({ mcpSessions, dumpedAt, keys }, null, 2);
    writeFileSync(join(__dirname, `fixtures/version-${version}.json`), `${json}\n`);
  } finally {
    await app.close();
    disconnect();
    await server.close();
  }
}

void main();
