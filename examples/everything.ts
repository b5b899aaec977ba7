// Run: npx tsx examples/everything.ts. Its tools show the environment, so it stays on loopback.
import type { AddressInfo } from 'node:net';
// @ts-expect-error The package ships no types.
import { createServer } from '@modelcontextprotocol/server-everything/dist/server/index.js';
import express from 'express';
import { mcpSessionRouter } from 'sessionward';

const mcp = mcpSessionRouter({
  server({ sessionId, onClose }) {
    const { server, cleanup } = createServer();
    onClose(() => cleanup(sessionId));
    return server;
  },
});

const app = express().use('/mcp', mcp);
const http = app.listen(Number(process.env.PORT ?? 3000), '127.0.0.1', (error) => {
  if (error) throw error;
  console.log(`http://127.0.0.1:${(http.address() as AddressInfo).port}/mcp`);
});
