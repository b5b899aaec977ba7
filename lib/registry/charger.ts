import { andThen, type Awaitable } from '../awaitable.js';
import type { Charge, Tally } from '../store/contract.js';
import { DEFAULT_MAX_COUNTERS, MemoryCounters } from '../store/memory/counters.js';
import type { Core } from './core.js';

export type Charger = (charge: Charge, now: number) => Awaitable<Tally>;

/** Charges the store's counters. While the store is down or full, this instance counts alone. */
export function chargerOf(core: Core): Charger {
  let local: MemoryCounters | undefined;

  function localCounters(): MemoryCounters {
    if (local) return local;
    const counters = new MemoryCounters(DEFAULT_MAX_COUNTERS);
    core.attach({ reset: () => counters.clear() });
    return (local = counters);
  }

  return (charge, now) =>
    andThen(
      core.store.counters.charge(charge, now),
      (tally) => tally,
      () => localCounters().charge(charge, now),
    );
}
