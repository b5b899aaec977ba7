import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { McpServer } from '@modelcontextprotocol/server';
import express from 'express';
import * as sessionward from 'sessionward';

const { callContext, eventStream, floodGuard, harnessGuard, idempotencyKey } = sessionward;

// Small shares, so that the run spends most of its time with each of them full.
const registry = sessionward.createRegistry({
  store: sessionward.memoryStore({
    maxIdempotencyBytes: 8 * 2 ** 20,
    maxCounters: 2000,
    maxHarnessSessions: 500,
  }),
});
const flood = floodGuard({ registry, blockAfter: 5, principalLimit: 1e6 });
const events = eventStream();
const runs = new Uint8Array(Number(process.argv[2]));
const decisions = {};
registry.on('decision', (decision) => {
  const name = `${decision.part} ${decision.action}`;
  decisions[name] = (decisions[name] ?? 0) + 1;
  events.send('decision', decision);
});

function toolServer({ caller }) {
  const server = new McpServer({ name: 'soak', version: '1.0.0' });
  server.registerTool('whoami', {}, async (context) => {
    await sleep(2);
    const text = `${caller.principal} ${callContext(context).caller.principal}`;
    return { content: [{ type: 'text', text }] };
  });
  return server;
}

const app = express().use((req, _res, next) => {
  req.user = { id: req.headers['x-login'] };
  next();
});

const gates = [{ name: 'plan', blocks: [{ kind: 'write' }], openedBy: [{ tool: 'make_plan' }] }];
app.use('/hooks', harnessGuard({ registry, flood, gates }));
for (const reusable of [false, true]) {
  const limits = { maxSessions: 64, maxResurrectableSessions: 500, allocationsPerMinute: 1e6 };
  const options = { registry, flood, reusable, server: toolServer, evictAfterIdleMs: 0, ...limits };
  app.use(`/mcp-${reusable}`, sessionward.mcpSessionRouter(options));
}

app.get('/events', events.serve);
app.get('/search', flood, (req, res) => res.json(req.flood));
app.delete('/sessions/:sessionId', async (req, res) => res.json(await registry.endSession(req)));
app.post('/writes', express.json(), idempotencyKey({ registry }), async (req, res) => {
  const { serial, chunks } = req.body;
  runs[serial] += 1;
  for (let chunk = 0; chunk < chunks; chunk += 1) {
    await sleep(1);
    res.write(' '.repeat(20_000));
  }
  await sleep(2);
  res.end(`${req.user.id} ${serial}`);
});

const server = app.listen(0, '127.0.0.1');
await once(server, 'listening');

process.on('message', () => {
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  const ranTwice = runs.filter((count) => count > 1).length;
  process.send({ megabytes: (heapUsed + arrayBuffers) / 1e6, ranTwice, decisions });
});
// Nothing here exits the process or cuts a connection: MCP streams are the registry's to end.
process.on('disconnect', () => {
  events.end();
  void registry.close().then(() => server.close());
});
process.send(server.address().port);
