import type { Request } from 'express';
import { type RateLimitInfo, rateLimit, type Store } from 'express-rate-limit';
import { holderOf } from '../../registry/caller.js';
import { chargerOf } from '../../registry/charger.js';
import type { McpSettings } from '../options.js';
import { Refusal } from '../protocol/refusals.js';
import type { Visit } from './visit.js';

const WINDOW_MS = 60_000;
/** Leaves `req.rateLimit` to the app's own limiter. */
const PROPERTY = 'mcpAllocations';

export type AllocationLimiter = (visit: Visit) => Promise<Refusal | undefined>;

/** Limits how fast one principal, or one address, can make the router build servers. */
export function allocationLimiter(settings: McpSettings): AllocationLimiter {
  const { core, allocationsPerMinute: limit } = settings;
  const holders = new WeakMap<Request, string>();
  const message = `More than ${limit} sessions were started in a minute (allocationsPerMinute).`;

  const limiter = rateLimit({
    windowMs: WINDOW_MS,
    limit,
    store: counterStore(settings),
    keyGenerator: (req) => holders.get(req)!,
    requestPropertyName: PROPERTY,
    legacyHeaders: false,
    validate: false,
    handler(req, _res, next) {
      const { resetTime } = (req as Request & { [PROPERTY]: RateLimitInfo })[PROPERTY];
      const retryAfterMs = Number(resetTime) - core.now();
      next(new Refusal(429, 'too_many_allocations', message, { retryAfterMs }));
    },
  });

  return ({ req, res, caller }) =>
    new Promise((resolve, reject) => {
      holders.set(req, holderOf(caller));
      void limiter(req, res, (error?: unknown) =>
        error === undefined || error instanceof Refusal ? resolve(error) : reject(error),
      );
    });
}

function counterStore({ core, name, allocationsPerMinute: limit }: McpSettings): Store {
  const charge = chargerOf(core);
  const counter = { session: undefined, key: name, limit, windowMs: WINDOW_MS, ceiling: undefined };
  return {
    async increment(holder) {
      const { count, resetAt } = await charge({ holder, ...counter }, core.now());
      return { totalHits: count, resetTime: new Date(resetAt) };
    },
    // The limiter asks for these, and calls them only under options that are not set.
    decrement() {},
    resetKey() {},
  };
}
