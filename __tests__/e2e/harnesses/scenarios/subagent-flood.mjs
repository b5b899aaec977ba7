import assert from 'node:assert/strict';
import { test } from 'node:test';
import { callContext, floodGuard, mcpSessionRouter } from '../../../../dist/index.js';
import { drive } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';
import { serverWithTool } from '../mcp-server.mjs';

const LOOPING = 'Search without end.';
const CALM = 'Search twice.';
const BLOCK_AFTER = 4;

const outcomeOf = (result) => /Served call \d+|Too many calls/.exec(result)?.[0] ?? result;

for (const harness of ['claude', 'codex']) {
  for (const chargedAt of ['the router', 'the hook and the router']) {
    await test(`${harness}: one subagent floods and is blocked, the other is served (${chargedAt})`, async (t) => {
      const servedAgents = [];
      const { hooksUrl, url } = await guardServer(t, (registry, app) => {
        const flood = floodGuard({ registry, blockAfter: BLOCK_AFTER, windowMs: 600_000 });
        const server = () =>
          serverWithTool('search', (context) => {
            const call = callContext(context);
            servedAgents.push(call.caller.agent);
            return `Served call ${call.flood.count}`;
          });
        app.use('/mcp', mcpSessionRouter({ registry, flood, server }));
        return chargedAt === 'the router' ? {} : { flood };
      });

      const { conversations } = await drive(t, harness, {
        hooksUrl,
        mcpUrl: `${url}/mcp`,
        turns: ({ subagent }) => [...subagent(LOOPING), ...subagent(CALM)],
        subagents: ({ mcp }) => ({
          [LOOPING]: Array.from({ length: BLOCK_AFTER + 2 }, () => mcp('search')),
          [CALM]: [mcp('search'), mcp('search')],
        }),
      });

      // The counts also show that a call which both routers saw was charged once.
      const served = [1, 2, 3, 4].map((count) => `Served call ${count}`);
      const blocked = ['Too many calls', 'Too many calls'];
      assert.deepEqual(conversations[LOOPING].results.map(outcomeOf), [...served, ...blocked]);
      assert.deepEqual(conversations[CALM].results.map(outcomeOf), served.slice(0, 2));
      assert.equal(new Set(servedAgents.filter(Boolean)).size, 2);
    });
  }
}
