import type { NextFunction, Request, RequestHandler, Response } from 'express';
import { andThen, type Awaitable, isPending } from '../awaitable.js';
import { useDictionaryMode } from '../http/dictionary-mode.js';
import { sendProblem, setRetryAfter } from '../http/problem.js';
import { addressOf, isUntrustedProxy, UNKNOWN_ADDRESS } from '../registry/address.js';
import { type FloodDecision, offerBudget, stoppedRequests } from '../registry/budget.js';
import type { CallerLike } from '../registry/caller.js';
import { idOf } from '../registry/identity.js';
import { headerWriter } from './headers.js';
import { Meter, type Reading, refusalCode, type Spender } from './meter.js';
import { type FloodGuardOptions, parseFloodOptions } from './options.js';

declare global {
  namespace Express {
    interface Request {
      /**
       * What `floodGuard` decided about this request.
       *
       * @example
       * res.json(req.flood?.softCapped ? results.slice(0, 3) : results);
       */
      flood?: FloodDecision;
    }
  }
}

export interface FloodGuard extends RequestHandler {
  /**
   * Charges one call that did not come through the middleware.
   *
   * @example
   * const { blocked, retryAfterMs } = await guard.record({ principal, session, agent });
   */
  record(this: void, caller: CallerLike): Promise<FloodDecision>;
}

/**
 * Slows, then stops, one looping agent, while its siblings go on under a shared ceiling.
 *
 * @example
 * app.post('/search', floodGuard({ softCapAfter: 20, blockAfter: 60 }), (req, res) => {
 *   res.json(search(req.body, { limit: req.flood?.softCapped ? 3 : 50 }));
 * });
 */
export function floodGuard(options?: FloodGuardOptions): FloodGuard {
  const settings = parseFloodOptions(options);
  const { core, id, skip, key: keyOf, onBlocked } = settings;
  const meter = new Meter(settings);
  const writeHeaders = headerWriter(settings);
  const charged = Symbol(id);
  type Marked = Request & { [charged]?: Reading | 'redeemed' };

  function charge(spender: Spender, req: Request, key?: string): Awaitable<Reading | undefined> {
    if (spender.principal === undefined && isUntrustedProxy(spender.address, req)) {
      core.warn(
        'untrusted_proxy',
        'A proxy forwards requests that have no principal, so all its clients share one budget. ' +
          "Set Express's 'trust proxy' to the number of proxies in front of the app.",
        req,
      );
    }
    if (!skip && !keyOf) return meter.charge(spender, key, req);
    return andThen(skip?.(req), (skipped) =>
      skipped
        ? undefined
        : andThen(keyOf?.(req), (own) => meter.charge(spender, idOf(own) ?? key, req)),
    );
  }

  function answer(reading: Reading, req: Marked, res: Response, next: NextFunction): unknown {
    const { decision, refusal } = reading;
    const earlier = req.flood;
    req[charged] = reading;
    // A laxer guard further on must not hide this request's soft cap from the handler.
    if (!earlier?.softCapped || decision.softCapped || decision.blocked) req.flood = decision;
    if (!res.headersSent) writeHeaders(res, reading, earlier !== undefined);
    if (refusal === undefined) return next();

    setRetryAfter(res, decision.retryAfterMs);
    stoppedRequests.add(req);
    if (!onBlocked) {
      return sendProblem(res, { status: 429, code: refusalCode(reading.tally), detail: refusal });
    }
    return onBlocked(req, res, (error?: unknown) => {
      if (!error) stoppedRequests.delete(req);
      next(error);
    });
  }

  function floodGuardMiddleware(req: Marked, res: Response, next: NextFunction): void {
    useDictionaryMode(req, res);
    if (req[charged] || isPreflight(req)) return next();
    const { principal, session, agent } = core.callers.identityOf(req);
    // `req.ip` is slow, and a principal's budget does not depend on it.
    const address = principal === undefined ? addressOf(req) : UNKNOWN_ADDRESS;
    const spender = { principal, session, agent, address };
    const done = andThen(charge(spender, req), (reading) =>
      reading ? answer(reading, req, res, next) : next(),
    );
    if (isPending(done)) done.then(undefined, next);
  }

  offerBudget(floodGuardMiddleware, {
    id,
    charge(caller, req: Marked, key) {
      // Mounted in front of the router as well, the guard has charged this request's first call.
      const earlier = req[charged];
      if (earlier === undefined || earlier === 'redeemed') return charge(caller, req, key);
      req[charged] = 'redeemed';
      return earlier;
    },
  });

  return Object.assign(floodGuardMiddleware, {
    record: async (caller: CallerLike) =>
      (await meter.charge(core.callers.callerOf(caller), undefined)).decision,
  });
}

function isPreflight(req: Request): boolean {
  return req.method === 'OPTIONS' && req.headers['access-control-request-method'] !== undefined;
}
