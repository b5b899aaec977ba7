import { afterEach } from '@jest/globals';
import * as v2 from '@modelcontextprotocol/client';
import { Client as V1Client } from '@modelcontextprotocol/sdk/client/index.js';
import { StreamableHTTPClientTransport as V1Transport } from '@modelcontextprotocol/sdk/client/streamableHttp.js';

const clients = new Set();

afterEach(async () => {
  await Promise.all([...clients].map((client) => client.close()));
  clients.clear();
});

/** A real SDK client: "v1", "v2", or "negotiating", which tries the stateless era first. */
export async function connect(kind, url, { headers, capabilities, prepare, authProvider } = {}) {
  const versionNegotiation = kind === 'negotiating' ? { mode: 'auto' } : undefined;
  const [Client, Transport] =
    kind === 'v1' ? [V1Client, V1Transport] : [v2.Client, v2.StreamableHTTPClientTransport];
  const client = new Client({ name: kind, version: '1' }, { capabilities, versionNegotiation });
  const transport = new Transport(new URL(url), { requestInit: { headers }, authProvider });
  clients.add(client);
  prepare?.(client, transport);
  await client.connect(transport);
  const call = async (name, value) =>
    (await client.callTool({ name, arguments: { value } })).content[0].text;
  return { client, transport, call };
}
