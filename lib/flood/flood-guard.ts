import type { NextFunction, Request, RequestHandler, Response } from 'express';
import { LRUCache } from 'lru-cache';
import { useDictionaryMode } from '../http/dictionary-mode.js';
import { sendProblem, setRefusalHeaders } from '../http/respond.js';
import { Refusal } from '../refusal.js';
import { addressOf, isUntrustedProxy, UNKNOWN_ADDRESS } from '../registry/address.js';
import { type FloodDecision, offerBudget, stoppedRequests } from '../registry/budget.js';
import type { CallerLike } from '../registry/caller.js';
import { idOf } from '../registry/identity.js';
import { headerWriter } from './headers.js';
import { type ChargedCaller, Meter, type Reading, refusalCode } from './meter.js';
import { type FloodGuardOptions, type FloodSettings, parseFloodOptions } from './options.js';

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

const MAX_ROUTER_PATHS = 10_000;

/** What each guard that a request has passed as middleware made of it. */
const passed = Symbol('floodGuard');
type Marked = Request & { [passed]?: { settings: FloodSettings; reading: Reading }[] };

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
  /** Where a request has gone on from this middleware to a router that holds this guard. */
  let routerPaths: LRUCache<string, true> | undefined;

  /** The request's latest pass through this guard, or through another of the same name. */
  function earlierPass(req: Marked) {
    return req[passed]?.findLast((pass) => pass.settings.id === id && pass.settings.core === core);
  }

  async function charge(caller: ChargedCaller, req: Request, key?: string) {
    warnOfProxy(settings, caller, req);
    if (skip && (await skip(req))) return undefined;
    const earlier = earlierPass(req)?.reading;
    if (earlier) return meter.judge(earlier.receipt, earlier.at, caller, req);
    return meter.charge(caller, (keyOf && idOf(await keyOf(req))) ?? key, req);
  }

  async function guard(req: Marked, res: Response, next: NextFunction): Promise<unknown> {
    const { principal, tenant, session, agent } = core.callers.identityOf(req);
    // `req.ip` is slow, and a principal's budget does not depend on it.
    const address = principal === undefined ? addressOf(req) : UNKNOWN_ADDRESS;
    const reading = await charge({ principal, tenant, session, agent, address }, req);
    if (!reading) return next();

    const { decision } = reading;
    const before = req.flood;
    (req[passed] ??= []).push({ settings, reading });
    // A laxer guard further on must not hide this request's soft cap from the handler.
    if (!before?.softCapped || decision.softCapped || decision.blocked) req.flood = decision;
    if (!res.headersSent) writeHeaders(res, reading, before !== undefined);
    if (reading.refusal === undefined) return next();

    const refusal = new Refusal(refusalCode(reading.receipt.tally), reading.refusal, decision);
    stoppedRequests.add(req);
    if (!onBlocked) return sendProblem(res, refusal);
    setRefusalHeaders(res, refusal);
    return onBlocked(req, res, (error?: unknown) => {
      if (!error) stoppedRequests.delete(req);
      next(error);
    });
  }

  function floodGuardMiddleware(req: Marked, res: Response, next: NextFunction): void {
    useDictionaryMode(req, res);
    const again = earlierPass(req)?.settings === settings;
    if (again || isPreflight(req) || routerPaths?.get(pathOf(req))) return next();
    guard(req, res, next).catch(next);
  }

  offerBudget(floodGuardMiddleware, {
    id,
    charge,
    // In front of the router, the guard cannot know the subagent or the token's user.
    async takeOver(req: Marked) {
      const earlier = earlierPass(req);
      if (!earlier) return;
      (routerPaths ??= new LRUCache({ max: MAX_ROUTER_PATHS })).set(pathOf(req), true);
      req[passed] = undefined;
      await earlier.reading.receipt.refund();
    },
  });

  return Object.assign(floodGuardMiddleware, {
    record: async (caller: CallerLike) =>
      (await meter.charge(core.callers.callerOf(caller))).decision,
  });
}

function warnOfProxy({ core }: FloodSettings, caller: ChargedCaller, req: Request): void {
  if (caller.principal !== undefined || !isUntrustedProxy(caller.address, req)) return;
  core.warnings.warn(
    'untrusted_proxy',
    'A proxy forwards requests that have no principal, so all its clients share one budget. ' +
      "Set Express's 'trust proxy' to the number of proxies in front of the app.",
    req,
  );
}

function pathOf({ method, originalUrl }: Request): string {
  return idOf(`${method} ${originalUrl.split('?', 1)[0]}`)!;
}

function isPreflight(req: Request): boolean {
  return req.method === 'OPTIONS' && req.headers['access-control-request-method'] !== undefined;
}
