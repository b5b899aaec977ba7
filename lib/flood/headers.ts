import type { ServerResponse } from 'node:http';
import { wholeSeconds } from '../http/respond.js';
import type { Reading } from './meter.js';
import type { FloodSettings } from './options.js';

export type HeaderWriter = (res: ServerResponse, reading: Reading, afterAnother: boolean) => void;

/** Writes the fields of draft-ietf-httpapi-ratelimit-headers, with one item for each level. */
export function headerWriter(settings: FloodSettings): HeaderWriter {
  const alone = formatter(settings, '');
  // Policy names must differ within a response, so a second guard's carry its name.
  const beside = formatter(settings, `${settings.name}-`);

  return (res, reading, afterAnother) => {
    const { policy, remaining } = afterAnother ? beside : alone;
    res.appendHeader('RateLimit-Policy', policy);
    res.appendHeader('RateLimit', remaining(reading));
    if (reading.decision.softCapped) res.setHeader('RateLimit-Soft-Capped', 'true');
  };
}

function formatter({ blockAfter, principalLimit, windowMs }: FloodSettings, prefix: string) {
  const agent = JSON.stringify(`${prefix}agent`);
  const principal = JSON.stringify(`${prefix}principal`);
  const window = wholeSeconds(windowMs);
  const policies = [`${agent};q=${blockAfter};w=${window}`];
  if (principalLimit) policies.push(`${principal};q=${principalLimit};w=${window}`);

  function remaining({ receipt: { tally }, decision, at }: Reading): string {
    // The draft wants Retry-After no earlier than any `t`.
    const latest = decision.blocked ? decision.retryAfterMs : windowMs;
    const item = (name: string, left: number, resetAt: number) =>
      `${name};r=${Math.max(0, left)};t=${wholeSeconds(Math.min(resetAt - at, latest))}`;

    const own = item(agent, blockAfter - tally.count, tally.resetAt);
    if (!principalLimit) return own;
    return `${own}, ${item(principal, principalLimit - tally.ceilingCount, tally.ceilingResetAt)}`;
  }

  return { policy: policies.join(', '), remaining };
}
