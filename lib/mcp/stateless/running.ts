import { type Refusal, unavailable } from '../protocol/refusals.js';

const MIN_PER_PRINCIPAL = 256;
/** How many principals it takes to use up the whole limit. */
const SHARES = 4;

/** Bounds the stateless requests that hold a server, and any one principal's share of them. */
export class RunningRequests {
  readonly #perPrincipal: number;
  readonly #counts = new Map<string | undefined, number>();
  #total = 0;

  constructor(maxSessions: number) {
    this.#perPrincipal = Math.max(MIN_PER_PRINCIPAL, maxSessions);
  }

  enter(principal: string | undefined): Refusal | undefined {
    const own = this.#counts.get(principal) ?? 0;
    const overShare = principal !== undefined && own >= this.#perPrincipal;
    if (overShare || this.#total >= SHARES * this.#perPrincipal) {
      const message = 'Too many stateless requests are running. The server can raise maxSessions.';
      return unavailable('request_limit_reached', message);
    }
    this.#counts.set(principal, own + 1);
    this.#total += 1;
    return undefined;
  }

  leave(principal: string | undefined): void {
    const own = this.#counts.get(principal)! - 1;
    if (own > 0) this.#counts.set(principal, own);
    else this.#counts.delete(principal);
    this.#total -= 1;
  }
}
