import { LRUCache } from 'lru-cache';
import type { Charge, CounterName, Counters, Tally, Usage } from '../store/contract.js';
import { MemoryCounters } from '../store/memory/counters.js';
import { REMOTE_MAX_COUNTERS } from '../store/sizes.js';
import { isPrincipalOwner } from '../store/owner.js';

const MAX_REMEMBERED_REFUSALS = 10_000;

/** What the store last said of a counter that it refused a call for. */
interface Spent {
  owner: string;
  counter: CounterName;
  count: number;
  resetAt: number;
}

/** The store's counters. While the store is down or full, this instance counts by itself. */
export class FallbackCounters implements Counters {
  #local = new MemoryCounters(REMOTE_MAX_COUNTERS);
  /** Counting starts from these in an outage, so that a caller who was blocked stays blocked. */
  #refused: LRUCache<string, Spent> | undefined;

  constructor(private readonly store: { shared: boolean; counters: Counters }) {}

  /** Never rejects. */
  async charge(charge: Charge, now: number): Promise<Tally> {
    try {
      const tally = await this.store.counters.charge(charge, now);
      if (this.store.shared) this.#remember(charge, tally);
      return tally;
    } catch {
      await Promise.all(levelsOf(charge).map((level) => this.#recall(charge, level, now)));
      return this.#local.charge(charge, now);
    }
  }

  /** Never rejects. It is not tried twice, since one that timed out may have taken effect. */
  async refund(charge: Charge, windows: Tally['windows'], amount: number): Promise<void> {
    const both = [this.store.counters, this.#local];
    await Promise.allSettled(both.map((counters) => counters.refund(charge, windows, amount)));
  }

  async dropSession(owner: string | undefined, session: string): Promise<void> {
    this.#forgetRefusals(owner, (counter) => counter.session === session);
    await this.#local.dropSession(owner, session);
    await this.store.counters.dropSession(owner, session);
  }

  async drop(owner: string, matches: (counter: CounterName) => boolean): Promise<void> {
    this.#forgetRefusals(owner, matches);
    await this.#local.drop(owner, matches);
    await this.store.counters.drop(owner, matches);
  }

  usage(now: number): Promise<Usage> {
    return this.store.counters.usage(now);
  }

  reset(): void {
    this.#local = new MemoryCounters(REMOTE_MAX_COUNTERS);
    this.#refused = undefined;
  }

  #remember(charge: Charge, tally: Tally): void {
    const refused = tally.overCeiling || tally.count > charge.limit;
    if (!refused && !this.#refused?.size) return;
    this.#refused ??= new LRUCache({ max: MAX_REMEMBERED_REFUSALS });
    const levels = [
      { count: tally.count - charge.cost, resetAt: tally.resetAt },
      { count: tally.ceilingCount, resetAt: tally.ceilingResetAt },
    ];
    for (const [at, counter] of levelsOf(charge).entries()) {
      const id = idOf(charge, counter);
      if (refused) this.#refused.set(id, { owner: charge.owner, counter, ...levels[at]! });
      // A charge with no limit is a look or a settlement, and says nothing of being blocked.
      else if (charge.limit < Infinity) this.#refused.delete(id);
    }
  }

  #forgetRefusals(owner: string | undefined, matches: (counter: CounterName) => boolean): void {
    const forgotten: string[] = [];
    this.#refused?.forEach((spent, id) => {
      const own = owner === undefined ? !isPrincipalOwner(spent.owner) : spent.owner === owner;
      if (own && matches(spent.counter)) forgotten.push(id);
    });
    for (const id of forgotten) this.#refused!.delete(id);
  }

  /** Brings the local counter up to what the store last said of it. */
  async #recall(charge: Charge, level: CounterName, now: number): Promise<void> {
    const id = idOf(charge, level);
    const spent = this.#refused?.get(id);
    this.#refused?.delete(id);
    if (!spent || spent.resetAt <= now) return;
    const windowMs = spent.resetAt - now;
    const { owner } = charge;
    const restore = {
      owner,
      ...level,
      cost: spent.count,
      limit: Infinity,
      windowMs,
      ceiling: undefined,
    };
    await this.#local.charge(restore, now);
  }
}

function levelsOf({ session, key, ceiling }: Charge): CounterName[] {
  const own = { session, key };
  return ceiling ? [own, { session: undefined, key: ceiling.key }] : [own];
}

function idOf({ owner }: Charge, { session, key }: CounterName): string {
  return JSON.stringify([owner, session, key]);
}
