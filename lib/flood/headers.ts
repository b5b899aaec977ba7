import type { ServerResponse } from 'node:http';
import { wholeSeconds } from '../http/respond.js';
import type { Reading } from './meter.js';
import type { FloodSettings } from './options.js';
import type { Terms } from './terms.js';

/** A structured field's integer has at most 15 digits (RFC 9651 §3.3.1). */
const MAX_INTEGER = 10 ** 15 - 1;

/** One guard's part in a response's fields of draft-ietf-httpapi-ratelimit-headers. */
export class RateLimitFields {
  readonly #own: string;
  readonly #ceiling: string;
  #latest: { terms: Terms; lengthMs: number; policy: string } | undefined;

  /** Policy names must differ within a response, so a second guard's have a prefix. */
  constructor({ per }: FloodSettings, prefix: string) {
    this.#own = JSON.stringify(prefix + per);
    this.#ceiling = JSON.stringify(`${prefix}principal`);
  }

  write(res: ServerResponse, reading: Reading): void {
    append(res, 'RateLimit-Policy', this.#policy(reading.terms, reading.count.period.lengthMs));
    append(res, 'RateLimit', this.#remaining(reading, reading));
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

  #policy(terms: Terms, lengthMs: number): string {
    if (this.#latest?.terms === terms && this.#latest.lengthMs === lengthMs) {
      return this.#latest.policy;
    }
    const item = (name: string, limit: number) =>
      `${name};q=${integer(limit)};w=${wholeSeconds(lengthMs)}`;
    const { blockAfter, principalLimit } = terms;
    const own = item(this.#own, blockAfter);
    const policy =
      principalLimit === undefined ? own : `${own}, ${item(this.#ceiling, principalLimit)}`;
    this.#latest = { terms, lengthMs, policy };
    return policy;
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

/** For a new header, `appendHeader` would check the name and the value twice. */
function append(res: ServerResponse, name: string, value: string): void {
  if (res.hasHeader(name)) res.appendHeader(name, value);
  else res.setHeader(name, value);
}

function integer(value: number): number {
  return Math.min(Math.max(value, 0), MAX_INTEGER);
}
