import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { McpServer } from '@modelcontextprotocol/server';
import express from 'express';
import * as sessionward from 'sessionward';
import { z } from 'zod';

const gates = [{ name: 'plan', blocks: [{ kind: 'write' }], openedBy: [{ tool: 'make_plan' }] }];
const rules = [({ input }) => input.pauseMs && sleep(input.pauseMs)];

/**
 * Serves an app with every part. A request's body is a job, which says how long the work takes
 * and how much it writes. `effect` stands for the work's side effect, and its result ends the
 * answer. `routers` has the options of each MCP router, by its path.
 */
export async function serve({ registry, flood, routers, effect }) {
  async function work(req, res) {
    const { chunks = 0, chunkBytes = 0, pauseMs = 1, headerBytes } = req.body;
    const receipt = effect(req.body);
    if (headerBytes) res.location(`/${receipt}`.padEnd(headerBytes, 'x'));
    for (let chunk = 0; chunk < chunks; chunk += 1) {
      res.write(String(chunk).padEnd(chunkBytes));
      await sleep(pauseMs);
    }
    await sleep(pauseMs);
    res.end(`${' '.repeat(req.body.lastBytes ?? 0)}|${req.user.id} ${receipt}`);
  }

  function toolServer({ caller }) {
    const server = new McpServer({ name: 'soak', version: '1.0.0' });
    server.registerTool('work', { inputSchema: z.looseObject({}) }, async (job, context) => {
      const receipt = effect(job);
      await sleep(job.pauseMs ?? 2);
      const principals = `${caller.principal} ${sessionward.callContext(context).caller.principal}`;
      const text = `${principals} ${receipt}${' '.repeat(job.lastBytes ?? 0)}`;
      return { content: [{ type: 'text', text }] };
    });
    return server;
  }

  const app = express().set('trust proxy', 'loopback');
  app.use((req, _res, next) => {
    if (req.headers['x-login']) req.user = { id: req.headers['x-login'] };
    next();
  });
  app.use('/hooks', sessionward.harnessGuard({ registry, flood, gates, rules }));
  for (const [path, options] of Object.entries(routers)) {
    app.use(
      path,
      sessionward.mcpSessionRouter({ registry, flood, server: toolServer, ...options }),
    );
  }
  app.get('/search', flood, (req, res) => res.json(req.flood));
  app.post('/writes', express.json(), sessionward.idempotencyKey({ registry }), work);
  const turns = sessionward.turnGuard({ registry });
  app.post('/sessions/:sessionId/turn', express.json(), turns, work);
  app.get('/sessions/:sessionId/turn', turns.resume);
  app.delete('/sessions/:sessionId', async (req, res) => res.json(await registry.endSession(req)));

  const server = app.listen(0, '127.0.0.1');
  await once(server, 'listening');
  return { app, server };
}

/** Counts the registry's decisions by part, action and code. */
export function countDecisions(registry) {
  const counts = {};
  registry.on('decision', ({ part, action, code }) => {
    const name = `${part} ${action} ${code}`;
    counts[name] = (counts[name] ?? 0) + 1;
  });
  return counts;
}

/** A megabyte is 2²⁰ bytes here, as it is in the limit of a container. */
export function megabytesInUse() {
  // The second collection waits for the buffers that the first found dead to be freed.
  globalThis.gc();
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return { heap: heapUsed / 2 ** 20, buffers: arrayBuffers / 2 ** 20 };
}
