import type { Part } from '../registry/core.js';
import { Totals } from './totals.js';
import type { Write } from './write.js';

const MAX_PER_KEY = 256;
const MAX_PER_HOLDER = 2000;
const MAX_IN_ALL = 10_000;

/** Bounds the duplicates that wait for an answer or follow one. */
export class WaitingRoom implements Part {
  readonly #byId = new Map<string, Set<() => void>>();
  readonly #byHolder = new Totals();

  /** Returns the way to leave, or undefined if there is no room. `dismiss` is called on close. */
  enter({ id, holder }: Write, dismiss: () => void): (() => void) | undefined {
    const waiting = this.#byId.get(id) ?? new Set();
    const full =
      waiting.size >= MAX_PER_KEY ||
      this.#byHolder.of(holder) >= MAX_PER_HOLDER ||
      this.#byHolder.sum >= MAX_IN_ALL;
    if (full) return undefined;
    this.#byId.set(id, waiting.add(dismiss));
    this.#byHolder.add(holder, 1);
    return () => {
      if (!waiting.delete(dismiss)) return;
      this.#byHolder.add(holder, -1);
      if (waiting.size === 0) this.#byId.delete(id);
    };
  }

  close(): void {
    for (const waiting of this.#byId.values()) for (const dismiss of waiting) dismiss();
  }
}
