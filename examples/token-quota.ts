import * as ai from 'ai';
import express, { Router } from 'express';
import { floodGuard, turnGuard } from 'sessionward';

const MAX_OUTPUT_TOKENS = 1000;
const CHARACTERS_PER_TOKEN = 4;

/**
 * The backend of chat.ts, with a monthly quota of tokens for each user. Mount it after your
 * authentication: `app.use('/api', chatWithQuota(model, tokensOfPlan))`.
 */
export function chatWithQuota(
  model: ai.LanguageModel,
  tokensOfPlan: (userId: string | undefined) => number | Promise<number>,
): Router {
  const turns = turnGuard({ session: (req) => req.params.id ?? req.body?.id });
  const quota = floodGuard({
    name: 'tokens',
    per: 'principal',
    resets: 'month',
    blockAfter: ({ caller }) => tokensOfPlan(caller.principal),
    // The most that the turn is likely to use. It stands if the turn is stopped.
    cost: ({ req }) =>
      Math.ceil(JSON.stringify(req?.body ?? '').length / CHARACTERS_PER_TOKEN) + MAX_OUTPUT_TOKENS,
  });

  const router = Router();
  // The quota comes after the turn guard, so that a request which joins a running turn is free.
  router.post('/chat', express.json({ limit: '4mb' }), turns, quota, async (req, response) => {
    const { settle } = req.flood!;
    const { stream } = ai.streamText({
      model,
      messages: await ai.convertToModelMessages(req.body.messages),
      maxOutputTokens: MAX_OUTPUT_TOKENS,
      abortSignal: req.turn.signal,
      onEnd: async ({ usage: { totalTokens } }) =>
        totalTokens === undefined ? undefined : settle(totalTokens),
      onError: () => settle(0),
    });
    await ai.pipeUIMessageStreamToResponse({ response, stream: ai.toUIMessageStream({ stream }) });
  });
  router.get('/chat/:id/stream', turns.resume);
  router.post('/chat/:id/stop', turns.stop);
  router.get('/usage', async (req, res) => void res.json(await quota.peek(req)));
  return router;
}
