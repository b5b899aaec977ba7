import type { Charge, Counters, Tally, Usage } from '../contract.js';
import { isPrincipalOwner } from '../owner.js';
import { Entry } from './holding.js';
import { Share } from './share.js';

export const DEFAULT_MAX_COUNTERS = 100_000;

/** A counter's typical cost on the heap, its key and its part of the indexes included. */
const BYTES_PER_COUNTER = 230;

class Counter extends Entry {
  count = 0;

  get weight(): number {
    return 1;
  }
  get pinned(): boolean {
    return false;
  }
  get lastResort(): boolean {
    return false;
  }
}

/** Outlasts its owner's counters, so that rotating agent ids cannot push it out. */
class Ceiling extends Counter {
  override get lastResort(): boolean {
    return true;
  }
}

export class MemoryCounters implements Counters {
  readonly #share: Share<Counter>;

  constructor(maxEntries: number) {
    // A caller with one agent holds two entries. Evicting the agent's counter from every such
    // caller before any ceiling would leave a full store with no limit per agent.
    this.#share = new Share({ limit: maxEntries, equalUpTo: 2 });
  }

  async charge(charge: Charge, now: number): Promise<Tally> {
    const { owner, limit, windowMs, ceiling } = charge;
    const share = this.#share;
    const holding = share.holdingOf(owner);
    const counterKey = keyOf(charge);
    let counter = share.unexpired(holding?.find(counterKey), now);
    let total = ceiling && share.unexpired(holding?.find(ceiling.key), now);

    const count = (counter?.count ?? 0) + 1;
    const overCeiling = ceiling !== undefined && (total?.count ?? 0) >= ceiling.limit;
    if (!overCeiling) {
      if (ceiling && count <= limit) {
        if (!total) share.add(owner, (total = new Ceiling(ceiling.key, now + windowMs)), now);
        total.count += 1;
      }
      if (!counter) share.add(owner, (counter = new Counter(counterKey, now + windowMs)), now);
      counter.count = count;
    }
    return {
      count,
      resetAt: counter?.expiresAt ?? now + windowMs,
      ceilingCount: total?.count ?? 0,
      ceilingResetAt: total?.expiresAt ?? now + windowMs,
      overCeiling,
    };
  }

  async refund(charge: Charge, tally: Tally, _now: number): Promise<void> {
    if (tally.overCeiling) return;
    const holding = this.#share.holdingOf(charge.owner);
    const takeBack = (key: string, resetAt: number) => {
      const counter = holding?.find(key);
      if (counter?.expiresAt === resetAt && --counter.count === 0) this.#share.remove(counter);
    };
    takeBack(keyOf(charge), tally.resetAt);
    if (charge.ceiling && tally.count <= charge.limit) {
      takeBack(charge.ceiling.key, tally.ceilingResetAt);
    }
  }

  async dropSession(owner: string | undefined, session: string): Promise<void> {
    const prefix = sessionPrefix(session);
    const holdings =
      owner === undefined
        ? [...this.#share.holdings()].filter((holding) => !isPrincipalOwner(holding.owner))
        : [this.#share.holdingOf(owner) ?? []];
    for (const holding of holdings) {
      for (const counter of holding) {
        if (counter.key.startsWith(prefix)) this.#share.remove(counter);
      }
    }
  }

  async usage(now: number): Promise<Usage> {
    this.#share.reclaimAll(now);
    return { entries: this.#share.size, bytes: this.#share.size * BYTES_PER_COUNTER };
  }

  clear(): void {
    this.#share.reclaimAll(Infinity);
  }
}

function keyOf({ session, key }: Charge): string {
  return session === undefined ? key : sessionPrefix(session) + key;
}

function sessionPrefix(session: string): string {
  return `${session.length}:${session}`;
}
