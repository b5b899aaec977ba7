import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { callContext, mcpSessionRouter } from '../../../../dist/index.js';
import { drive, HARNESSES } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';
import { serverWithTool } from '../mcp-server.mjs';

const token = 'ann-token';
const verifyToken = (given) => (given === token ? { principal: 'ann' } : null);
/** No matcher opens it: only the tool's handler can. */
const gates = [{ name: 'plan', blocks: [{ kind: 'write' }], hint: 'Call make_plan first' }];

for (const harness of HARNESSES) {
  for (const reusable of [false, true]) {
    await test(`${harness} calls an MCP tool whose handler opens a gate (reusable: ${reusable})`, async (t) => {
      const { hooksUrl, url } = await guardServer(t, (registry, app) => {
        const server = () =>
          serverWithTool('make_plan', async (context) => {
            const { caller } = callContext(context);
            await registry.mark(caller, 'plan');
            return `Planned for ${caller.principal}`;
          });
        app.use('/mcp', mcpSessionRouter({ registry, verifyToken, reusable, server }));
        return { gates, verifyToken };
      });

      const { results, project } = await drive(t, harness, {
        hooksUrl,
        mcpUrl: `${url}/mcp`,
        token,
        turns: ({ write, mcp }, folder) => [
          write(join(folder, 'early.txt'), 'early\n'),
          mcp('make_plan'),
          write(join(folder, 'late.txt'), 'late\n'),
        ],
      });

      assert.match(results[0], /Call make_plan first/);
      assert.match(results[1], /Planned for ann/);
      const written = ['early.txt', 'late.txt'].filter((name) => existsSync(join(project, name)));
      assert.deepEqual(written, ['late.txt']);
    });
  }
}
