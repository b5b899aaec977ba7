import type { Part } from '../registry/core.js';

const MAX_PER_KEY = 256;
const MAX_IN_ALL = 10_000;

/** Bounds the duplicates that wait for an answer or follow one. */
export class WaitingRoom implements Part {
  readonly #byId = new Map<string, Set<() => void>>();
  #size = 0;

  /** Returns the way to leave, or undefined if there is no room. `dismiss` is called on close. */
  enter(id: string, dismiss: () => void): (() => void) | undefined {
    const waiting = this.#byId.get(id) ?? new Set();
    if (waiting.size >= MAX_PER_KEY || this.#size >= MAX_IN_ALL) return undefined;
    this.#byId.set(id, waiting.add(dismiss));
    this.#size += 1;
    return () => {
      if (!waiting.delete(dismiss)) return;
      this.#size -= 1;
      if (waiting.size === 0) this.#byId.delete(id);
    };
  }

  close(): void {
    for (const waiting of this.#byId.values()) for (const dismiss of waiting) dismiss();
  }
}
