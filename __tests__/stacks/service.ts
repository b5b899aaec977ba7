import { Client, StreamableHTTPClientTransport } from '@modelcontextprotocol/client';
import { McpServer } from '@modelcontextprotocol/server';
import { afterEach } from '@jest/globals';
import express from 'express';
import {
  callContext,
  floodGuard,
  harnessGuard,
  idempotencyKey,
  mcpSessionRouter,
} from 'sessionward';

const clients = [];
afterEach(() => Promise.all(clients.splice(0).map((client) => client.close())));

/** All four parts on one registry, mounted as the README does. */
export function mountService(router, registry, limits = {}) {
  const flood = floodGuard({ registry, ...limits });
  const service = { runs: 0, release: undefined };
  const released = new Promise((resolve) => (service.release = resolve));
  const reply = (value) => ({ content: [{ type: 'text', text: JSON.stringify(value) }] });

  function server() {
    const tools = new McpServer({ name: 'service', version: '1.0.0' });
    tools.registerTool('whoami', {}, (context) => reply(callContext(context)));
    tools.registerTool('approve', {}, async (context) => {
      await registry.mark(callContext(context).caller, 'plan');
      return reply('approved');
    });
    tools.registerTool('wait', {}, async ({ mcpReq }) => {
      const params = { progressToken: mcpReq._meta.progressToken, progress: 1 };
      await mcpReq.notify({ method: 'notifications/progress', params });
      await released;
      return reply('released');
    });
    return tools;
  }

  const gates = [{ name: 'plan', blocks: [{ kind: 'write' }], hint: 'Get approval.' }];
  router.use('/hooks', harnessGuard({ registry, flood, gates }));
  router.use('/mcp', mcpSessionRouter({ registry, flood, server }));
  router.post('/input', express.json(), idempotencyKey({ registry }), flood, (req, res) => {
    res.status(202).json({ run: ++service.runs, ...req.flood, padding: ' '.repeat(2000) });
  });
  return service;
}

/** What a harness and an app's own client send to that service. */
export function clientOf(url, headers = {}) {
  const post = (path, body) =>
    fetch(url + path, {
      method: 'POST',
      headers: { 'Content-Type': 'application/json', ...headers },
      body: JSON.stringify(body),
    });

  return {
    prompt: (idempotencyKey = 'key') => post('/input', { input: 'Hello', idempotencyKey }),

    /** Resolves to the reason for a denial, or to undefined. */
    async hook(tool_name, more = {}) {
      const tool_input = tool_name === 'Write' ? { file_path: '/a.txt', content: 'secret' } : {};
      const call = { tool_name, tool_input, ...more };
      const body = { hook_event_name: 'PreToolUse', session_id: 'own', ...call };
      const { hookSpecificOutput } = await (await post('/hooks/claude', body)).json();
      return hookSpecificOutput?.permissionDecisionReason;
    },

    async connect(era = 'session') {
      const options = era === 'stateless' ? { versionNegotiation: { mode: 'auto' } } : {};
      const client = new Client({ name: 'test', version: '1.0.0' }, options);
      clients.push(client);
      const transport = new StreamableHTTPClientTransport(new URL(`${url}/mcp`), {
        requestInit: { headers },
      });
      await client.connect(transport);
      return async (name, _meta, callOptions) => {
        const { content, isError } = await client.callTool({ name, _meta }, callOptions);
        return isError ? { refusal: content[0].text } : JSON.parse(content[0].text);
      };
    },
  };
}

export const ERAS = ['session', 'stateless'];
