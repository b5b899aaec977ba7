import assert from 'node:assert/strict';
import { once } from 'node:events';
import { join } from 'node:path';
import { afterEach, describe, test } from 'node:test';
import { auth, createMCPClient } from '@ai-sdk/mcp';
import { MCPServerStreamableHttp } from '@openai/agents-core';
import { fromProject } from '../conformance/fixture/project.mjs';

const express = fromProject('express');
const { Client } = fromProject('@modelcontextprotocol/client');
const { StdioClientTransport } = fromProject('@modelcontextprotocol/client/stdio');
const { createRegistry, mcpSessionRouter } = fromProject('./lib/index.ts');
const { authProvider, mockIssuer } = fromProject('./__tests__/mcp/support/issuer.ts');
const SERVERS = {
  v1: fromProject('@modelcontextprotocol/sdk/server/mcp.js').McpServer,
  v2: fromProject('@modelcontextprotocol/server').McpServer,
};

const cleanUps = [];
afterEach(async () => {
  for (const cleanUp of cleanUps.splice(0).reverse()) await cleanUp();
});

async function serve(app) {
  const server = app.listen(0, '127.0.0.1');
  await once(server, 'listening');
  cleanUps.push(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** Its one tool names the user, after long enough for a session's answer to become a stream. */
async function startRouter(sdk, optionsFor = () => {}) {
  const app = express();
  const url = `${await serve(app)}/mcp`;
  const registry = createRegistry();
  cleanUps.push(() => registry.close());
  function server({ caller }) {
    const mcp = new SERVERS[sdk]({ name: 'test', version: '1' });
    mcp.registerTool('who', {}, async () => {
      await new Promise((resolve) => setTimeout(resolve, 100));
      return { content: [{ type: 'text', text: caller.principal ?? 'nobody' }] };
    });
    return mcp;
  }
  app.use('/mcp', mcpSessionRouter({ registry, server, ...optionsFor(url) }));
  return url;
}

/** Each connects at its defaults, lists the tools, and resolves to a function that calls one. */
const CLIENTS = {
  async '@ai-sdk/mcp'(url, { provider } = {}) {
    const connect = () =>
      createMCPClient({ transport: { type: 'http', url, authProvider: provider } });
    const finish = (authorizationCode) =>
      auth(provider, {
        serverUrl: url,
        authorizationCode,
        resourceMetadataUrl: new URL(`${url}/.well-known/oauth-protected-resource`),
      });
    const client = await (provider ? provider.loggingIn(connect, finish) : connect());
    cleanUps.push(() => client.close());
    const tools = await client.tools();
    return async (name, input) => (await tools[name].execute(input, { messages: [] })).content;
  },

  async 'OpenAI Agents'(url, { headers } = {}) {
    const client = new MCPServerStreamableHttp({
      url,
      requestInit: { headers },
      clientSessionTimeoutSeconds: 60,
    });
    await client.connect();
    cleanUps.push(() => client.close());
    assert.ok((await client.listTools()).some(({ name }) => name === 'who'));
    return (name, input) => client.callTool(name, input);
  },

  async 'mcp-remote'(url, { headers = {} } = {}) {
    const program = join(import.meta.dirname, 'node_modules/mcp-remote/dist/proxy.js');
    const given = Object.entries(headers).flatMap((header) => ['--header', header.join(':')]);
    // With --no-oauth it opens no browser.
    const args = [program, url, '--no-oauth', '--silent', ...given];
    const client = new Client({ name: 'desktop', version: '1' });
    await client.connect(new StdioClientTransport({ command: process.execPath, args }));
    cleanUps.push(() => client.close());
    assert.ok((await client.listTools()).tools.some(({ name }) => name === 'who'));
    return async (name, input) => (await client.callTool({ name, arguments: input })).content;
  },
};

for (const [name, connect] of Object.entries(CLIENTS)) {
  for (const sdk of Object.keys(SERVERS)) {
    void describe(`${name}, with a ${sdk} server`, () => {
      const who = async (call) => (await call('who', {}))[0].text;

      for (const reusable of [false, true]) {
        void test(`connects and calls, reusable: ${reusable}`, async () => {
          const url = await startRouter(sdk, () => ({ reusable }));
          assert.equal(await who(await connect(url)), 'nobody');
        });
      }

      void test('pairs', async () => {
        const verifyToken = (principal) => ({ principal });
        const call = await connect(await startRouter(sdk, () => ({ pairing: true, verifyToken })));
        await call('connect_session', { token: 'ann' });
        assert.equal(await who(call), 'ann');
      });

      void test("is served with the issuer's token", async () => {
        const issuer = await mockIssuer(serve);
        const url = await startRouter(sdk, (resource) => ({
          oauth: { issuer: issuer.url, resource, scopes: ['read'] },
        }));
        const headers = {
          Authorization: `Bearer ${await issuer.mint({ aud: url, scope: 'read' })}`,
        };
        assert.equal(await who(await connect(url, { headers, provider: authProvider() })), 'ann');
      });
    });
  }
}
