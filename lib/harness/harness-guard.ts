import { type Request, type RequestHandler, type Response, Router } from 'express';
import { useDictionaryMode } from '../http/dictionary-mode.js';
import { type JsonBody, jsonBodyReader } from '../http/json-body.js';
import { FOREIGN_ORIGIN } from '../http/origin.js';
import { sendProblem } from '../http/respond.js';
import { Refusal as Refused } from '../refusal.js';
import { claude } from './dialects/claude.js';
import { codex } from './dialects/codex.js';
import type { Dialect } from './dialects/dialect.js';
import { gemini } from './dialects/gemini.js';
import { neutral, payloadOfQuery } from './dialects/neutral.js';
import { answerHook } from './hook.js';
import { type HarnessGuardOptions, parseHarnessOptions } from './options.js';
import { Refusal } from './refusal.js';
import { reportSessions } from './session-state.js';
import { sendState } from './state-route.js';

const MAX_BODY_BYTES = 16 * 2 ** 20;

/**
 * Answers the hooks of Claude Code, Codex, Gemini CLI and other harnesses with one set of gates
 * and rules. Mount it ahead of any body parser, and set up each harness with `hookConfig`.
 *
 * @example
 * app.use('/hooks', harnessGuard({
 *   gates: [{
 *     name: 'plan',
 *     blocks: [{ kind: 'write' }],
 *     openedBy: [{ tool: 'make_plan' }],
 *     hint: 'Call make_plan before you edit.',
 *   }],
 * }));
 */
export function harnessGuard(options?: HarnessGuardOptions): Router {
  const settings = parseHarnessOptions(options);
  const { core, allowsOrigin, verifyToken } = settings;
  const readBody = jsonBodyReader(MAX_BODY_BYTES);
  core.attach({
    verifiesTokens: verifyToken !== undefined,
    report: (snapshot) => reportSessions(settings, snapshot),
  });

  function payloadOf(body: JsonBody | Refused, req: Request): unknown {
    if (body instanceof Refused) {
      const code = body.code === 'body_too_large' ? 'event_too_large' : 'malformed_event';
      throw new Refusal(code, body.detail);
    }
    if (body.parsedByApp) {
      core.warnings.warn(
        'hook_body_already_parsed',
        "A body parser runs before harnessGuard, so that parser's size limit applies, and a " +
          'large edit may be refused. Mount harnessGuard first.',
        req,
      );
    }
    return body.value;
  }

  function posted(dialect: Dialect): RequestHandler {
    return (req, res) => {
      useDictionaryMode(req, res);
      if (!allowsOrigin(req)) return sendProblem(res, FOREIGN_ORIGIN);
      void Promise.all([readBody(req, res, ''), settings.flood?.takeOver(req)]).then(([body]) =>
        answerHook(settings, dialect, req, res, () => payloadOf(body, req)),
      );
    };
  }

  function queried(answer: (req: Request, res: Response, query: URLSearchParams) => void) {
    return (req: Request, res: Response) => {
      if (!allowsOrigin(req)) return sendProblem(res, FOREIGN_ORIGIN);
      res.setHeader('Cache-Control', 'no-store');
      // `req.query` has whatever shape the app's own query parser gives it.
      answer(req, res, new URLSearchParams(/\?(.*)/s.exec(req.url)?.[1]));
    };
  }

  const check = neutral('pre');
  return Router({ mergeParams: true })
    .post('/claude', posted(claude))
    .post('/codex', posted(codex))
    .post('/gemini', posted(gemini))
    .post('/session-start', posted(neutral('start')))
    .post('/check', posted(check))
    .post('/post-tool', posted(neutral('post')))
    .get(
      '/check',
      queried((req, res, query) =>
        answerHook(settings, check, req, res, () => payloadOfQuery(query)),
      ),
    )
    .get(
      '/state',
      queried((req, res, query) => void sendState(settings, req, res, query)),
    );
}
