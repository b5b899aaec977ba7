import type { Request, Response } from 'express';
import { andThen, type Awaitable } from '../awaitable.js';
import { sendJson } from '../http/respond.js';
import type { Caller } from '../registry/caller.js';
import type { SessionCaller } from '../registry/harness-sessions.js';
import { attempt } from './attempt.js';
import { authenticate } from './authenticate.js';
import { ALLOW, type Decision } from './decision.js';
import type { Dialect, HookEvent, Phase } from './dialects/dialect.js';
import { EVENT_HEADER, TIMEOUT_HEADER } from './hook-headers.js';
import type { HarnessSettings } from './options.js';
import { settleGates, takeNudge } from './post-tool.js';
import { PreToolCheck } from './pre-tool.js';
import { Refusal, refusalOf, refuse } from './refusal.js';
import { recordEvent } from './session-record.js';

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
    const { core, dryRun } = settings;
    if (phase !== 'pre' && dialect.readsErrors) return refuse(core, error, req, res);
    const { code, message } = refusalOf(core, error, req);
    const action = phase === 'pre' ? 'deny' : 'refuse';
    core.decisions.report({ part: 'harness', action, code, dryRun }, caller ?? {}, req);
    if (phase !== 'pre') return send(res, {});
    const reason = `This call could not be checked, so it is denied. ${message}`;
    const decision: Decision = dryRun ? ALLOW : { action: 'deny', code, reason };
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

function warnOfShortTimeout({ core, rules, ruleTimeoutMs }: HarnessSettings, req: Request): void {
  if (rules.length === 0 || !(Number(req.headers[TIMEOUT_HEADER]) <= ruleTimeoutMs)) return;
  core.warnings.warn(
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
