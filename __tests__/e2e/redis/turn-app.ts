import { pipeUIMessageStreamToResponse, streamText, toUIMessageStream } from 'ai';
import { MockLanguageModelV4 } from 'ai/test';
import express from 'express';
import { turnGuard } from 'sessionward';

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
    async function* parts() {
      yield { type: 'text-start', id: 't' };
      yield { type: 'text-delta', id: 't', delta: 'first words, ' };
      await released;
      yield { type: 'text-delta', id: 't', delta: 'last words' };
      yield { type: 'text-end', id: 't' };
      const usage = { inputTokens: { total: 1 }, outputTokens: { total: 4 } };
      yield { type: 'finish', finishReason: { unified: 'stop' }, usage };
    }
    const model = new MockLanguageModelV4({
      async doStream({ abortSignal }) {
        report('ran');
        abortSignal.addEventListener('abort', () => report('aborted'));
        return { stream: ReadableStream.from(parts()) };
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
