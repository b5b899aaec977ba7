import type { Request } from 'express';
import type { FloodDecision } from '../registry/budget.js';
import type { Reading } from './meter.js';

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

/** One guard's charge on a request. */
interface Charged {
  guard: object;
  /** Taken by the first call that a router finds in the request. */
  reading: Reading | undefined;
  earlier: Charged | undefined;
}

/**
 * `req.flood`, which also remembers the guards that have charged the request. Express gives each
 * request a shape of its own, so a second property there would cost more than the whole decision.
 */
export class RequestFlood implements FloodDecision {
  count: number;
  windowStart: number;
  softCapped: boolean;
  blocked: boolean;
  retryAfterMs: number;
  readonly #charged: Charged;

  constructor(guard: object, reading: Reading, earlier: Request['flood']) {
    const { decision } = reading;
    // A laxer guard further on must not hide a soft cap from the handler.
    const shown =
      earlier?.softCapped && !decision.softCapped && !decision.blocked ? earlier : decision;
    this.count = shown.count;
    this.windowStart = shown.windowStart;
    this.softCapped = shown.softCapped;
    this.blocked = shown.blocked;
    this.retryAfterMs = shown.retryAfterMs;
    this.#charged = { guard, reading, earlier: RequestFlood.#chargesOf(earlier) };
  }

  static chargeBy(guard: object, flood: Request['flood']): Charged | undefined {
    let charged = RequestFlood.#chargesOf(flood);
    while (charged && charged.guard !== guard) charged = charged.earlier;
    return charged;
  }

  static #chargesOf(flood: Request['flood']): Charged | undefined {
    return flood instanceof RequestFlood ? flood.#charged : undefined;
  }
}
