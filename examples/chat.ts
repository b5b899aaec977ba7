// The whole backend for the AI SDK's useChat. Run: npx tsx examples/chat.ts
import type { AddressInfo } from 'node:net';
import * as ai from 'ai';
import express from 'express';
import { defaultRegistry, turnGuard } from 'sessionward';
import { model } from './demo-model.js';

// Mount your authentication first. Without it, whoever knows a chat's id can read it.
const app = express();
const turns = turnGuard({ session: (req) => req.params.id ?? req.body?.id });

app.post('/api/chat', express.json({ limit: '4mb' }), turns, async (req, response) => {
  const messages = await ai.convertToModelMessages(req.body.messages);
  const { stream } = ai.streamText({ model, messages, abortSignal: req.turn.signal });
  // With an id from the server, a resumed answer replaces the part that the client has.
  const answer = ai.toUIMessageStream({ stream, generateMessageId: ai.generateId });
  await ai.pipeUIMessageStreamToResponse({ response, stream: answer });
});
app.get('/api/chat/:id/stream', turns.resume);
app.post('/api/chat/:id/stop', turns.stop);

const server = app.listen(Number(process.env.PORT ?? 3000), '127.0.0.1', (error) => {
  if (error) throw error;
  console.log(`http://127.0.0.1:${(server.address() as AddressInfo).port}/api/chat`);
});

process.once('SIGTERM', () => {
  server.close();
  void defaultRegistry.close();
});
