// Run: npx tsx examples/stdio-gateway.ts <command> [arguments]. It has no log-in, so it stays on loopback.
import type { AddressInfo } from 'node:net';
import type { Transport } from '@modelcontextprotocol/client';
import { StdioClientTransport } from '@modelcontextprotocol/client/stdio';
import express from 'express';
import { defaultRegistry, mcpSessionRouter } from 'sessionward';

const [command, ...args] = process.argv.slice(2);
if (!command) throw new Error('Give the command that starts a stdio MCP server.');

/** Only a session connects to its server, so a client that tries the stateless era starts no child. */
function server() {
  const child = new StdioClientTransport({ command: command!, args });
  async function connect(session: Transport) {
    const hangUp = () => void session.close();
    session.onmessage = (message) => void child.send(message).catch(hangUp);
    child.onmessage = (message) => void session.send(message);
    child.onclose = hangUp;
    await child.start();
  }
  return { connect, close: () => child.close() };
}

// At most eight children run. An idle session's is stopped, and started again when it is needed.
const app = express().use('/mcp', mcpSessionRouter({ server, maxSessions: 8, idleTtlMs: 300_000 }));
const http = app.listen(Number(process.env.PORT ?? 3000), '127.0.0.1', (error) => {
  if (error) throw error;
  console.log(`http://127.0.0.1:${(http.address() as AddressInfo).port}/mcp`);
});
process.once('SIGTERM', () => void (http.close(), defaultRegistry.close()));
