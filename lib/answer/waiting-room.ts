import { Quota } from '../registry/quota.js';
import type { Work } from './lease.js';

const MAX_PER_WORK = 256;

export interface Waiter {
  /** The work has moved on. */
  wake?(): void;
  /** The registry is closing. */
  dismiss(): void;
}

/** Bounds the duplicates that wait for an answer or follow one, and wakes them. */
export class WaitingRoom {
  readonly #byId = new Map<string, Set<Waiter>>();
  readonly #quota = new Quota({ each: 2000, total: 10_000 });

  /** Returns the way to leave, or undefined if there is no room. */
  enter({ id, budgetOwner }: Work, waiter: Waiter): (() => void) | undefined {
    const waiters = this.#byId.get(id) ?? new Set();
    const giveBack = waiters.size < MAX_PER_WORK && this.#quota.take(budgetOwner);
    if (!giveBack) return undefined;
    this.#byId.set(id, waiters.add(waiter));
    return () => {
      giveBack();
      if (waiters.delete(waiter) && waiters.size === 0) this.#byId.delete(id);
    };
  }

  wake(id: string): void {
    this.#byId.get(id)?.forEach((waiter) => waiter.wake?.());
  }

  dismissAll(): void {
    for (const waiters of this.#byId.values()) for (const waiter of waiters) waiter.dismiss();
  }
}
