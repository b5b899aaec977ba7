import { isPrincipalOwner } from '../owner.js';
import type { HeapItem } from './heap.js';

/** Most owners hold a few entries, and a Map for each would double the store's memory. */
const MAX_UNINDEXED = 4;

export abstract class Entry implements HeapItem {
  heapIndex = 0;
  older: this | undefined;
  newer: this | undefined;
  /** Set by the share that admits the entry. */
  holding!: Holding<this>;

  constructor(
    readonly key: string,
    public expiresAt: number,
  ) {}

  /** What it counts against the share's limit. */
  abstract get weight(): number;
  /** Never evicted. */
  abstract get pinned(): boolean;
  /** Evicted only when its owner has nothing else to lose. */
  abstract get lastResort(): boolean;
}

/** One owner's entries in one share, oldest first. */
export class Holding<Item extends Entry> implements HeapItem {
  heapIndex = 0;
  /** Of the entries that can be evicted. */
  weight = 0;
  pinnedWeight = 0;
  /** Orders owners by their latest write. */
  lastWrite = 0;
  #oldest: Item | undefined;
  #newest: Item | undefined;
  #index: Map<string, Item> | undefined;
  readonly isPrincipal: boolean;

  constructor(readonly owner: string) {
    this.isPrincipal = isPrincipalOwner(owner);
  }

  get empty(): boolean {
    return this.#oldest === undefined;
  }

  find(key: string): Item | undefined {
    if (this.#index) return this.#index.get(key);
    let passed = 0;
    let entry = this.#newest;
    for (; entry && entry.key !== key; entry = entry.older) passed += 1;
    if (passed > MAX_UNINDEXED) this.#index = new Map([...this].map((each) => [each.key, each]));
    return entry;
  }

  append(entry: Item): void {
    entry.older = this.#newest;
    entry.newer = undefined;
    if (this.#newest) this.#newest.newer = entry;
    else this.#oldest = entry;
    this.#newest = entry;
    this.#index?.set(entry.key, entry);
  }

  unlink(entry: Item): void {
    if (entry.older) entry.older.newer = entry.newer;
    else this.#oldest = entry.newer;
    if (entry.newer) entry.newer.older = entry.older;
    else this.#newest = entry.older;
    this.#index?.delete(entry.key);
  }

  nextToEvict(): Item | undefined {
    let lastResort: Item | undefined;
    for (let entry = this.#oldest; entry; entry = entry.newer) {
      if (entry.pinned) continue;
      if (!entry.lastResort) return entry;
      lastResort ??= entry;
    }
    return lastResort;
  }

  /** The current entry may be unlinked along the way. */
  *[Symbol.iterator](): Generator<Item> {
    for (let entry = this.#oldest; entry; entry = entry.newer) yield entry;
  }
}
