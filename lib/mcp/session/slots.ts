import type { McpSettings } from '../options.js';
import { Refusal, unavailable } from '../protocol/refusals.js';
import { Recency } from '../recency.js';

export interface Occupant {
  readonly busy: boolean;
  readonly usedAt: number;
}

export type Standing =
  { kind: 'provisional' | 'anonymous' } | { kind: 'principal' | 'paired'; principal: string };

export type Reservation<Item> = { victim: Item | undefined; limit: Limit | undefined };

type Limit = 'maxSessions' | 'maxSessionsPerIdentity' | 'maxUnauthenticatedSessions';

export const LIMIT_CODES: Record<Limit, string> = {
  maxSessions: 'session_limit_reached',
  maxSessionsPerIdentity: 'identity_limit_reached',
  maxUnauthenticatedSessions: 'provisional_limit_reached',
};

const isFree = ({ busy }: Occupant) => !busy;

/** The policy of who may hold a server, and who gives way. It closes nothing itself. */
export class Slots<Item extends Occupant> {
  readonly #standings = new Map<Item, Standing>();
  readonly #provisional = new Recency<Item>();
  /** Provisional and anonymous sessions together. */
  readonly #unprotected = new Recency<Item>();
  /** Principals' sessions, bar the paired ones, which would lose their token. */
  readonly #rebuildable = new Recency<Item>();
  readonly #byPrincipal = new Map<string, Recency<Item>>();

  constructor(private readonly settings: McpSettings) {}

  get size(): number {
    return this.#standings.size;
  }

  /** Seats the item in place of the victim, if any. A refused item keeps the slot that it had. */
  reserve(item: Item, standing: Standing): Reservation<Item> | Refusal {
    const before = this.#standings.get(item);
    this.release(item);
    const limit = this.#limitReached(standing);
    const victim = limit && this.#victim(standing, limit);
    if (limit && !victim) {
      if (before) this.#seat(item, before);
      const message = `All ${this.settings[limit]} sessions allowed by ${limit} are in use.`;
      return unavailable(LIMIT_CODES[limit], message);
    }
    if (victim) this.release(victim);
    this.#seat(item, standing);
    return { victim, limit };
  }

  use(item: Item): void {
    const standing = this.#standings.get(item);
    if (standing) for (const queue of this.#queuesOf(standing)) queue.use(item);
  }

  release(item: Item): void {
    const standing = this.#standings.get(item);
    if (!standing) return;
    this.#standings.delete(item);
    for (const queue of this.#queuesOf(standing)) queue.delete(item);
    if ('principal' in standing && this.#ownOf(standing.principal).size === 0) {
      this.#byPrincipal.delete(standing.principal);
    }
  }

  #limitReached(standing: Standing): Limit | undefined {
    const { maxSessions, maxSessionsPerIdentity, maxUnauthenticatedSessions } = this.settings;
    if (standing.kind === 'provisional' && this.#provisional.size >= maxUnauthenticatedSessions) {
      return 'maxUnauthenticatedSessions';
    }
    const own = 'principal' in standing ? this.#byPrincipal.get(standing.principal) : undefined;
    if (own && own.size >= maxSessionsPerIdentity) return 'maxSessionsPerIdentity';
    return this.size >= maxSessions ? 'maxSessions' : undefined;
  }

  #victim(standing: Standing, limit: Limit): Item | undefined {
    const { core, resurrects, evictAfterIdleMs } = this.settings;
    if ('principal' in standing && limit === 'maxSessionsPerIdentity') {
      return this.#ownOf(standing.principal).oldest(isFree);
    }
    if (!resurrects) return undefined;
    if (standing.kind === 'provisional') return this.#provisional.oldest(isFree);
    const unprotected = this.#unprotected.oldest(isFree);
    if (unprotected || standing.kind === 'anonymous') return unprotected;
    const idlest = this.#rebuildable.oldest(isFree);
    return idlest && core.now() - idlest.usedAt >= evictAfterIdleMs ? idlest : undefined;
  }

  #seat(item: Item, standing: Standing): void {
    this.#standings.set(item, standing);
    this.use(item);
  }

  #queuesOf(standing: Standing): Recency<Item>[] {
    switch (standing.kind) {
      case 'provisional':
        return [this.#provisional, this.#unprotected];
      case 'anonymous':
        return [this.#unprotected];
      case 'principal':
        return [this.#ownOf(standing.principal), this.#rebuildable];
      case 'paired':
        return [this.#ownOf(standing.principal)];
    }
  }

  #ownOf(principal: string): Recency<Item> {
    let own = this.#byPrincipal.get(principal);
    if (!own) this.#byPrincipal.set(principal, (own = new Recency()));
    return own;
  }
}
