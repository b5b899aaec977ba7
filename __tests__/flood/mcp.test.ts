import { McpServer } from '@modelcontextprotocol/server';
import { Client, StreamableHTTPClientTransport } from '@modelcontextprotocol/client';
import { describe, expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { z } from 'zod';
import { callContext, floodGuard, harnessGuard, mcpSessionRouter } from 'sessionward';
import { testLogin, testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';

const headers = { 'X-Test-Login': 'ann' };

function server() {
  const built = new McpServer({ name: 'test', version: '1' });
  const inputSchema = z.object({ realCost: z.number().optional() });
  for (const name of ['cheap', 'dear']) {
    built.registerTool(name, { inputSchema }, async ({ realCost }, ctx) => {
      if (realCost !== undefined) await callContext(ctx).flood.settle(realCost);
      return { content: [{ type: 'text', text: 'done' }] };
    });
  }
  return built;
}

describe.each([
  ['a session', undefined],
  ['the stateless era', { mode: 'auto' }],
])('in %s', (_, versionNegotiation) => {
  async function setUp(options) {
    const { registry } = testRegistry();
    const flood = floodGuard({ registry, per: 'principal', ...options });
    const app = express()
      .use(testLogin)
      .use('/hooks', harnessGuard({ registry, flood }))
      .use('/mcp', mcpSessionRouter({ registry, flood, server }));
    const url = await serve(app);
    const client = new Client({ name: 'test', version: '1' }, { versionNegotiation });
    await client.connect(
      new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { requestInit: { headers } }),
    );
    const call = async (name, input = {}, _meta?) =>
      (await client.callTool({ name, arguments: input, _meta })).content[0].text;
    const used = async () => (await flood.peek({ principal: 'ann' })).used;
    return { url, call, used, close: () => client.close() };
  }

  const cost = ({ tool }) => (tool === 'dear' ? 50 : 1);

  test('the cost sees the tool, and its handler settles it', async () => {
    const { call, used, close } = await setUp({ blockAfter: 60, cost });
    await call('dear', { realCost: 20 });
    expect(await call('dear')).toContain('costs 50 units');
    await call('cheap');
    expect(await used()).toBe(21);
    await close();
  });

  test('a handler settles the charge that the hook made, and the call is no repeat', async () => {
    const { url, call, used, close } = await setUp({ blockAfter: 60, cost, repeatLimit: 1 });
    const tool = { tool_name: 'mcp__test__dear', tool_input: { realCost: 7 }, tool_use_id: 'id' };
    const event = { hook_event_name: 'PreToolUse', session_id: 's', ...tool };
    await request(url).post('/hooks/claude').set(headers).send(event);
    expect(await used()).toBe(50);
    expect(await call('dear', { realCost: 7 }, { 'claudecode/toolUseId': 'id' })).toBe('done');
    expect(await used()).toBe(7);
    await close();
  });

  test('the same call again is refused in words', async () => {
    const { call, close } = await setUp({ repeatLimit: 1 });
    await call('cheap');
    expect(await call('cheap')).toContain('same call 2 times in a row');
    expect(await call('dear')).toBe('done');
    await close();
  });
});
