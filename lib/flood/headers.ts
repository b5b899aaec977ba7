import type { ServerResponse } from 'node:http';
import { wholeSeconds } from '../http/respond.js';
import type { Reading } from './meter.js';
import type { FloodSettings } from './options.js';

/** A structured field's integer has at most 15 digits (RFC 9651 §3.3.1). */
const MAX_INTEGER = 10 ** 15 - 1;

/** One guard's part in a response's fields of draft-ietf-httpapi-ratelimit-headers. */
export class RateLimitFields {
  readonly #own: string;
  readonly #ceiling: string;

  /** Policy names must differ within a response, so a second guard's have a prefix. */
  constructor({ per }: FloodSettings, prefix: string) {
    this.#own = JSON.stringify(prefix + per);
    this.#ceiling = JSON.stringify(`${prefix}principal`);
  }

  write(res: ServerResponse, reading: Reading): void {
    const { blockAfter, principalLimit } = reading.terms;
    const window = wholeSeconds(reading.count.period.lengthMs);
    const policy = (name: string, limit: number) => `${name};q=${integer(limit)};w=${window}`;
    const own = policy(this.#own, blockAfter);
    res.appendHeader(
      'RateLimit-Policy',
      principalLimit === undefined ? own : `${own}, ${policy(this.#ceiling, principalLimit)}`,
    );
    res.appendHeader('RateLimit', this.#remaining(reading, reading));
    if (reading.decision.softCapped) res.setHeader('RateLimit-Soft-Capped', 'true');
  }

  /** A later guard has refused the request, so this one's charge has been taken back. */
  rewrite(res: ServerResponse, reading: Reading, refused: Reading): void {
    const [before, after] = [this.#remaining(reading, reading), this.#remaining(reading, refused)];
    const values = [res.getHeader('RateLimit') ?? []].flat();
    res.setHeader(
      'RateLimit',
      values.map((value) => (value === before ? after : String(value))),
    );
  }

  /** `last` is the reading that decides the request. */
  #remaining({ terms, count, decision }: Reading, last: Reading): string {
    const { charge, tally, at } = count;
    const { blocked, retryAfterMs } = last.decision;
    // The draft wants Retry-After no earlier than any `t`.
    const latest = blocked && retryAfterMs > 0 ? retryAfterMs : Infinity;
    const item = (name: string, left: number, resetAt: number) =>
      `${name};r=${integer(left)};t=${wholeSeconds(Math.min(resetAt - at, latest))}`;

    const unspent = blocked && !tally.overCeiling ? charge.cost : 0;
    const own = item(this.#own, terms.blockAfter - tally.count + unspent, tally.resetAt);
    if (terms.principalLimit === undefined) return own;
    const left = terms.principalLimit - tally.ceilingCount + (decision.blocked ? 0 : unspent);
    return `${own}, ${item(this.#ceiling, left, tally.ceilingResetAt)}`;
  }
}

function integer(value: number): number {
  return Math.min(Math.max(value, 0), MAX_INTEGER);
}
