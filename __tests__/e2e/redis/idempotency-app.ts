import { once } from 'node:events';
import { pipeUIMessageStreamToResponse, streamText, toUIMessageStream } from 'ai';
import express from 'express';
import { idempotencyKey } from 'sessionward';
import { twoPartModel } from './two-part-model.js';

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
    const model = twoPartModel({
      first: 'first words',
      released,
      onCall() {
        report('ran');
        if (++calls === 1 && req.body.overloaded) throw new Error('The provider is overloaded.');
      },
    });
    const { stream } = streamText({ model, prompt: 'Hello', onError: req.idempotency.release });
    void pipeUIMessageStreamToResponse({ response: res, stream: toUIMessageStream({ stream }) });
  });
  return app;
}
