import { join } from 'node:path';
import express, { type Express, type Request } from 'express';
import type { Logger } from 'pino';
import { type Options, pinoHttp } from 'pino-http';
import { floodGuard, idempotencyKey, type Registry } from 'sessionward';
import { z } from 'zod';
import { agentRoutes } from './agent-routes.js';
import { createAuth, requireOrigin } from './auth.js';
import { Refusal, sendRefusal } from './refusal.js';
import type { Sessions } from './sessions.js';
import { settings } from './settings.js';

interface AppOptions {
  registry: Registry;
  logger: Logger;
  sessions: Sessions;
  token: string;
  origins: string[];
}

const keyed = z.strictObject({ idempotencyKey: z.string().nullish() });
const prompt = keyed.extend({ input: z.string().regex(/\S/, 'expected some text') });
const answer = z.strictObject({ approve: z.boolean() });

const page = express.static(join(__dirname, 'public'), {
  setHeaders: (res) =>
    res.setHeader('Content-Security-Policy', "default-src 'self'; frame-ancestors 'none'"),
});

const logging: Options = {
  // The page polls, so reads that succeed would drown the rest.
  customLogLevel: (req, res) => (req.method === 'GET' && res.statusCode < 400 ? 'debug' : 'info'),
  // The default logs every header, and with them the token and the cookie.
  serializers: {
    req: ({ id, method, url }: Request) => ({ id, method, path: url.split('?')[0] }),
    res: ({ statusCode }: { statusCode: number }) => ({ statusCode }),
  },
};

export function createApp({ registry, logger, sessions, token, origins }: AppOptions): Express {
  const { requireOperator, requireAgent, signIn } = createAuth(token, sessions);
  const { hooks, mcp } = agentRoutes(registry, sessions);
  const app = express().disable('x-powered-by');

  app.use(pinoHttp({ logger, ...logging }), requireOrigin(origins));
  app.get('/healthz', (_req, res) => res.json({ status: 'ok' }));

  // These two read their own bodies and refuse in their own protocols, so they go first.
  app.use('/api/sessions/:sessionId/hooks', requireAgent, hooks);
  app.use('/api/sessions/:sessionId/mcp', requireAgent, mcp);

  app.use('/api', requireOperator, express.json({ limit: '256kb' }));
  app.post('/api/login', signIn);

  // In this order a replay costs nothing, and a 429 is not remembered.
  app.post(
    ['/api/sessions', '/api/sessions/:sessionId/input'],
    idempotencyKey({ registry }),
    floodGuard({ registry, name: 'prompts' }),
  );

  app.post('/api/sessions', (req, res) => {
    keyed.parse(req.body ?? {});
    res.status(201).json({ id: sessions.create().id });
  });
  app.get('/api/sessions', (_req, res) => {
    res.json({ agent: settings.AGENT, sessions: sessions.list() });
  });
  app.get('/api/sessions/:sessionId', (req, res) => {
    res.json(sessions.get(req.params.sessionId));
  });
  app.delete('/api/sessions/:sessionId', async (req, res) => {
    await sessions.delete(req.params.sessionId);
    res.status(204).end();
  });
  app.post('/api/sessions/:sessionId/input', (req, res) => {
    const turn = sessions.get(req.params.sessionId).prompt(prompt.parse(req.body).input);
    res.status(202).json({ turn });
  });
  app.get('/api/sessions/:sessionId/events', (req, res) => {
    sessions.get(req.params.sessionId).events.serve(req, res);
  });
  app.post('/api/sessions/:sessionId/interrupt', (req, res) => {
    sessions.get(req.params.sessionId).interrupt();
    res.status(202).end();
  });
  app.get('/api/sessions/:sessionId/approvals', (req, res) => {
    res.json({ approvals: sessions.get(req.params.sessionId).approvals.list() });
  });
  app.post('/api/sessions/:sessionId/approvals/:approvalId', (req, res) => {
    const { approvals } = sessions.get(req.params.sessionId);
    approvals.answer(req.params.approvalId, answer.parse(req.body).approve);
    res.status(204).end();
  });

  app.use(page, () => {
    throw new Refusal(404, 'not_found', 'There is no such route.');
  });
  return app.use(sendRefusal);
}
