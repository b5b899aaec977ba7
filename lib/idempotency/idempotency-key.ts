import type { NextFunction, Request, RequestHandler, Response } from 'express';
import { andThen, type Awaitable, isPending } from '../awaitable.js';
import type { CallerLike } from '../registry/caller.js';
import { useDictionaryMode } from '../http/dictionary-mode.js';
import { Exchange } from './exchange.js';
import { agreed, keyInBody, keyInHeader, type KeyReading } from './key.js';
import { ledgerOf } from './ledger.js';
import { type IdempotencyKeyOptions, parseIdempotencyOptions } from './options.js';
import { type Refusal, refusal } from './refusals.js';
import { type Body, inspectBody } from './request/body.js';
import { watchForHiddenKey } from './request/hidden-key.js';
import { runOnce, type RunResult } from './run.js';

export interface IdempotencyGuard extends RequestHandler {
  /**
   * Runs `work` once for this caller and key, without HTTP. A throw frees the key and is passed
   * on. With no key, the work just runs.
   *
   * @example
   * const result = await guard.run({ principal, session }, key, message, () => send(message));
   * socket.send(JSON.stringify(result.outcome === 'refused' ? result.code : result.value));
   */
  run<Value>(
    this: void,
    caller: CallerLike,
    key: string | null | undefined,
    payload: unknown,
    work: () => Value | PromiseLike<Value>,
  ): Promise<RunResult<Value>>;
}

/** Marks a request that a guard has taken, which would wait for itself at a second one. */
const taken = Symbol('idempotencyKey');
type Marked = Request & { [taken]?: true };

/**
 * Runs a keyed write once, and gives every retry the first answer.
 *
 * @example
 * app.post('/sessions/:sessionId/input', express.json(), idempotencyKey(), (req, res) => {
 *   res.status(202).json(sendPrompt(req.params.sessionId, req.body.input));
 * });
 */
export function idempotencyKey(options?: IdempotencyKeyOptions): IdempotencyGuard {
  const settings = parseIdempotencyOptions(options);
  const { core, header, bodyField, required } = settings;
  const methods = new Set(settings.methods);
  const ledger = ledgerOf(core);
  const missing: Refusal = {
    ...refusal('idempotency_key_missing'),
    detail: `This write needs an idempotency key. Send a unique one in the ${header} header.`,
  };
  const hidden = refusal('idempotency_key_hidden');

  function keyOf(inHeader: KeyReading, body: Body): KeyReading {
    if (body.hidesKey) return hidden;
    return agreed(inHeader, keyInBody(body.value, bodyField)) ?? (required ? missing : undefined);
  }

  function passUnkeyed(req: Marked, res: Response, body: Body, next: NextFunction): void {
    if (!bodyField || body.state !== 'unread') return next();
    watchForHiddenKey(req, res, bodyField, {
      pass: next,
      refuse: () => new Exchange(settings, ledger, req, res).refuse(hidden),
      missed: () => req[taken] ?? core.warnings.warn(hidden.code, hidden.detail, req),
    });
  }

  function idempotencyKeyMiddleware(req: Marked, res: Response, next: NextFunction): void {
    if (!methods.has(req.method) || req[taken]) return next();
    useDictionaryMode(req, res);
    const inHeader = keyInHeader(req, header);
    const inspected = inspectBody(req, res, bodyField, inHeader !== undefined);

    const done = andThen(inspected, (body): Awaitable<void> => {
      // The client went while we looked at its body, which the app's parser would now skip.
      if (isPending(inspected) && req.readableAborted) return;
      const key = keyOf(inHeader, body);
      if (key === undefined) return passUnkeyed(req, res, body, next);
      req[taken] = true;
      const exchange = new Exchange(settings, ledger, req, res);
      return typeof key === 'object' ? exchange.refuse(key) : exchange.serve(key, body, next);
    });
    if (isPending(done)) done.then(undefined, next);
  }

  const run: IdempotencyGuard['run'] = (...args) => runOnce(settings, ...args);
  return Object.assign(idempotencyKeyMiddleware, { run });
}
