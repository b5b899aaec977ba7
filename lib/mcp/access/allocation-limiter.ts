import { budgetOwnerOf } from '../../registry/caller.js';
import type { McpSettings } from '../options.js';
import { Refusal } from '../protocol/refusals.js';
import type { Visit } from './visit.js';

export type AllocationLimiter = (visit: Visit) => Promise<Refusal | undefined>;

/** Limits how fast one principal, or one address, can make the router build servers. */
export function allocationLimiter({
  core,
  name,
  allocationsPerMinute: limit,
}: McpSettings): AllocationLimiter {
  const counter = { session: undefined, key: name, limit, windowMs: 60_000, ceiling: undefined };
  const message = `More than ${limit} sessions were started in a minute (allocationsPerMinute).`;
  return async ({ caller }) => {
    const now = core.now();
    const { tally } = await core.charge({ owner: budgetOwnerOf(caller), ...counter }, now);
    if (tally.count <= limit) return undefined;
    return new Refusal(429, 'too_many_allocations', message, { retryAfterMs: tally.resetAt - now });
  };
}
