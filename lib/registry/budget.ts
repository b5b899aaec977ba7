import type { Request } from 'express';
import { z } from 'zod';
import type { Caller, CallerLike } from './caller.js';

export interface FloodDecision {
  /** This call's number in its agent's window, from 1. */
  count: number;
  windowStart: number;
  /** The agent is past `softCapAfter`: serve it, but trim the results. */
  softCapped: boolean;
  blocked: boolean;
  /** How long until a call would pass; 0 unless blocked. */
  retryAfterMs: number;
}

/** A decision, with the words that go with it. */
export interface Verdict {
  decision: FloodDecision;
  /** Refuse the call with these words. Absent when it may pass, as it always may in a dry run. */
  refusal?: string | undefined;
  /** Words for the model, on the first soft-capped call of a window. */
  nudge?: string | undefined;
}

/** What the two routers need of the flood guard that the user hands them. */
export interface Budget {
  /** Names its counters, and is the same on every instance. */
  readonly id: string;
  /**
   * Says that this request is a router's to charge. A router calls it as each request arrives, so
   * that the same guard, mounted in front, stands back. Never rejects.
   */
  takeOver(req: Request): Promise<void>;
  /**
   * Charges one call, and reports the decision event. `key` names the counter in place of the
   * caller's session and agent. The guard's `skip`, `header` and `key` options apply, and only a
   * throw from one of those fails it. A skipped call has no verdict.
   */
  charge(caller: Caller, req: Request, key?: string): Promise<Verdict | undefined>;
}

/** Requests that a flood guard has stopped, with whatever status. Their handlers have not run. */
export const stoppedRequests = new WeakSet<object>();

const budgets = new WeakMap<object, Budget>();

export function offerBudget(guard: object, budget: Budget): void {
  budgets.set(guard, budget);
}

/** The routers' `flood` option, as users see it: the result of `floodGuard()`. */
export interface FloodOption {
  (...args: never[]): unknown;
  record(caller: CallerLike): Promise<FloodDecision>;
}

export const floodOption = z
  .custom<object>((guard) => budgets.has(guard as object), 'expected the result of floodGuard()')
  .transform((guard) => budgets.get(guard)!)
  .optional();
