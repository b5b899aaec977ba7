import type { Request, Response } from 'express';
import { andThen, type Awaitable } from '../awaitable.js';
import { sendJson } from '../http/json.js';
import { sendProblem } from '../http/problem.js';
import type { Caller } from '../registry/caller.js';
import { bearerOf } from '../registry/credentials.js';
import type { SessionCaller } from '../registry/harness-sessions.js';
import { grantOf } from '../registry/verify-token.js';
import { attempt } from './attempt.js';
import type { Decision, Dialect, HookEvent, Phase } from './dialects/dialect.js';
import { EVENT_HEADER, TIMEOUT_HEADER } from './hook-headers.js';
import type { HarnessSettings } from './options.js';
import { settleGates, takeNudge } from './post-tool.js';
import { PreToolCheck } from './pre-tool.js';
import { Refusal, type RefusalCode } from './refusal.js';
import { recordEvent } from './session.js';

const STATUSES: Record<RefusalCode, number> = {
  malformed_event: 400,
  invalid_token: 401,
  event_too_large: 413,
  matcher_failed: 500,
  check_failed: 500,
  verify_token_failed: 503,
  store_unavailable: 503,
};

/** Answers one hook request. Whatever goes wrong, a pre-tool event gets 200 and a deny. */
export function answerHook(
  settings: HarnessSettings,
  dialect: Dialect,
  req: Request,
  res: Response,
  readPayload: () => unknown,
): void {
  const eventHeader = req.headers[EVENT_HEADER] as string | undefined;
  let phase: Phase | undefined;
  let caller: Caller | undefined;

  function handle(): Awaitable<void> {
    const payload = readPayload();
    phase = dialect.phaseOf(payload, eventHeader);
    if (!phase) throw new Refusal('malformed_event', 'The event has no "hook_event_name".');
    return andThen(authenticate(settings, req), (verified) => {
      caller = verified;
      const event = dialect.read(payload, phase!);
      const answer = answerEvent(settings, dialect, event, callerIn(event, verified), req);
      return andThen(answer, (body) => send(res, body));
    });
  }

  function fail(error: unknown): void {
    // An event that cannot be told apart may be a pre-tool one.
    phase ??= dialect.phaseOf(undefined, eventHeader) ?? 'pre';
    if (phase !== 'pre' && dialect.readsErrors) return refuse(settings, error, req, res);
    const { core, dryRun } = settings;
    const { code, message } = refusalOf(settings, error, req);
    const action = phase === 'pre' ? 'deny' : 'refuse';
    core.decisions.report({ part: 'harness', action, code, dryRun }, caller ?? {}, req);
    if (phase !== 'pre') return send(res, {});
    const reason = `This call could not be checked, so it is denied. ${message}`;
    const decision: Decision = dryRun ? { action: 'allow' } : { action: 'deny', code, reason };
    send(res, dialect.answer(decision));
  }

  void attempt(handle, fail);
}

function answerEvent(
  settings: HarnessSettings,
  dialect: Dialect,
  event: HookEvent,
  caller: SessionCaller,
  req: Request,
): Awaitable<object> {
  if (event.phase === 'pre') {
    warnOfShortTimeout(settings, req);
    const decision = new PreToolCheck(settings, dialect, event, caller, req).run();
    return andThen(decision, (made) => dialect.answer(made));
  }
  return andThen(recordEvent(settings.core, caller, event), (fields) => {
    if (event.phase !== 'post') return {};
    const settled = settleGates(settings, dialect, event, caller, fields);
    const nudge = andThen(settled, () => takeNudge(settings, caller, fields));
    return andThen(nudge, (words) => (words && dialect.nudgeAfterTool?.(words)) || {});
  });
}

/** The route and `identify` come before the payload. */
function callerIn(event: HookEvent, caller: Caller): SessionCaller {
  const { principal, owner, address, session = event.session, agent = event.agent } = caller;
  if (session !== undefined) return { principal, owner, address, session, agent };
  throw new Refusal('malformed_event', 'The event has no "session_id".');
}

export function authenticate(
  { core, verifyToken }: HarnessSettings,
  req: Request,
): Awaitable<Caller> {
  const caller = core.callers.callerOf(req);
  if (!verifyToken) return caller;
  const token = bearerOf(req);
  const advice = "Tell the user to check the variable that the hook's tokenEnv names.";
  if (!token) throw new Refusal('invalid_token', `The request has no bearer token. ${advice}`);
  return grantOf(verifyToken, token).then(
    (grant) => {
      if (!grant) throw new Refusal('invalid_token', `The bearer token is not valid. ${advice}`);
      return core.callers.callerOf({ ...caller, principal: grant.principal ?? caller.principal });
    },
    (error: unknown) => {
      // The error may quote the token, and its message goes to the log.
      const cause = new Error(String(error).replaceAll(token, '<token>'));
      throw new Refusal('verify_token_failed', "The server's verifyToken failed.", { cause });
    },
  );
}

/** Answers a request on which no tool waits. */
export function refuse(settings: HarnessSettings, error: unknown, req: Request, res: Response) {
  const { code, message: detail } = refusalOf(settings, error, req);
  if (res.headersSent) return;
  if (code === 'invalid_token') res.setHeader('WWW-Authenticate', 'Bearer');
  sendProblem(res, { status: STATUSES[code], code, detail });
}

/** The app's own error goes to its log, and never to the model. */
function refusalOf({ core }: HarnessSettings, error: unknown, req: Request): Refusal {
  if ((error as { code?: unknown } | null)?.code === 'store_unavailable') {
    return new Refusal('store_unavailable', "The server's store is unavailable.");
  }
  const refusal =
    error instanceof Refusal
      ? error
      : new Refusal('check_failed', 'The server failed; its log has the cause.', { cause: error });
  if (STATUSES[refusal.code] >= 500) {
    const cause = (refusal.cause as Partial<Error> | null | undefined)?.message ?? '';
    core.warn(refusal.code, `A hook event was refused. ${refusal.message} ${cause}`.trim(), req);
  }
  return refusal;
}

function warnOfShortTimeout({ core, rules, ruleTimeoutMs }: HarnessSettings, req: Request): void {
  if (rules.length === 0 || !(Number(req.headers[TIMEOUT_HEADER]) <= ruleTimeoutMs)) return;
  core.warn(
    'hook_timeout_too_short',
    `A hook gives up before the rules' ${ruleTimeoutMs} ms have passed. ` +
      "Make its settings again with a timeoutMs above harnessGuard's ruleTimeoutMs.",
    req,
  );
}

/** The app's own time-out middleware may have answered while a rule ran. */
function send(res: Response, body: object): void {
  if (!res.headersSent) sendJson(res, 200, JSON.stringify(body));
}
