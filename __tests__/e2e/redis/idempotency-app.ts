import { once } from 'node:events';
import { pipeUIMessageStreamToResponse, streamText, toUIMessageStream } from 'ai';
import { MockLanguageModelV4 } from 'ai/test';
import express from 'express';
import { idempotencyKey } from 'sessionward';

/** Keyed routes that stream. Each writes its first part, and the rest once it is `released`. */
export function buildApp({ registry, report, released }) {
  const app = express().use(express.json(), idempotencyKey({ registry }));

  app.post('/count', async (req, res) => {
    report('ran');
    res.type('text').write('0;');
    await released;
    for (let number = 1; number < req.body.to; number += 1) {
      if (!res.write(`${number};`)) await once(res, 'drain');
      if (number % 100 === 0) await new Promise(setImmediate);
    }
    res.end();
    report('ended');
  });

  app.post('/charge', (req) => {
    req.idempotency.keep();
    report('ran');
  });

  let calls = 0;
  app.post('/chat', (req, res) => {
    async function* parts() {
      yield { type: 'text-start', id: 't' };
      yield { type: 'text-delta', id: 't', delta: 'first words' };
      await released;
      yield { type: 'text-delta', id: 't', delta: 'last words' };
      yield { type: 'text-end', id: 't' };
      const usage = { inputTokens: { total: 1 }, outputTokens: { total: 4 } };
      yield { type: 'finish', finishReason: { unified: 'stop' }, usage };
    }
    const model = new MockLanguageModelV4({
      async doStream() {
        report('ran');
        if (++calls === 1 && req.body.overloaded) throw new Error('The provider is overloaded.');
        return { stream: ReadableStream.from(parts()) };
      },
    });
    const { stream } = streamText({ model, prompt: 'Hello', onError: req.idempotency.release });
    void pipeUIMessageStreamToResponse({ response: res, stream: toUIMessageStream({ stream }) });
  });
  return app;
}
