import { afterEach } from '@jest/globals';
import { Client } from '@modelcontextprotocol/sdk/client/index.js';
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js';
import { ElicitRequestSchema } from '@modelcontextprotocol/sdk/types.js';
import { until } from '../../support/redis.js';

const clients = [];
afterEach(() => Promise.all(clients.splice(0).map((client) => client.close())));

/**
 * Connects the SDK's client, and waits for its GET stream. `route` picks the instance for each
 * JSON-RPC message; for a GET or a DELETE it is given that verb as the `method`.
 */
export async function connectMcp(route, headers) {
  let listening = false;
  const transport = new StreamableHTTPClientTransport(new URL('http://127.0.0.1/mcp'), {
    requestInit: { headers },
    async fetch(_url, init) {
      const message = init.body ? JSON.parse(init.body) : { method: init.method };
      const response = await route(message).send('/mcp', init);
      listening ||= init.method === 'GET' && response.ok;
      return response;
    },
  });

  const client = new Client(
    { name: 'tester', version: '1' },
    { capabilities: { elicitation: {} } },
  );
  const notifications = [];
  client.fallbackNotificationHandler = async (notification) => notifications.push(notification);
  client.setRequestHandler(ElicitRequestSchema, () => ({
    action: 'accept',
    content: { colour: 'green' },
  }));
  clients.push(client);
  await client.connect(transport);
  await until(() => listening);
  return { client, transport, notifications, sessionId: transport.sessionId };
}
