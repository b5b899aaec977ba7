import { pipeUIMessageStreamToResponse, streamText, toUIMessageStream } from 'ai';
import express from 'express';
import { turnGuard } from 'sessionward';
import { twoPartModel } from './two-part-model.js';

/** One chat in three protocols. Each answer has a first part, and the rest once it is `released`. */
export function buildApp({ registry, report, released }) {
  const app = express().use(express.json(), (req, _res, next) => {
    req.user = { id: 'ann' };
    next();
  });
  const onEnd = ({ reason }) => report('ended', reason);
  const turns = turnGuard({ registry, session: () => 'c', onEnd });
  registry.on('decision', ({ code }) => report('decided', code));
  app.get('/api/chat/:id/stream', turns.resume);
  app.post('/api/chat/:id/stop', turns.stop);

  app.post('/api/chat', turns, (req, res) => {
    const model = twoPartModel({
      first: 'first words, ',
      released,
      onCall({ abortSignal }) {
        report('ran');
        abortSignal.addEventListener('abort', () => report('aborted'));
      },
    });
    const { stream } = streamText({ model, prompt: 'Hello', abortSignal: req.turn.signal });
    const answer = toUIMessageStream({ stream, generateMessageId: () => req.turn.id });
    void pipeUIMessageStreamToResponse({ response: res, stream: answer });
  });

  app.post(['/chat/completions', '/v1/messages'], turns, async (req, res) => {
    report('ran');
    await released;
    if (!req.body.stream) return res.json({ id: req.turn.id });
    const data = JSON.stringify({ type: 'message_start', id: req.turn.id });
    res.type('text/event-stream').write(`event: message_start\ndata: ${data}\n\n`);
    res.end();
  });
  return app;
}
