/** Keeps track of work that has begun, so that a deletion or a shutdown can wait for it. */
export class Pending<Key> {
  readonly #byKey = new Map<Key, Set<Promise<void>>>();

  /** The work lasts until the returned function is called. */
  begin(key: Key): () => void {
    let resolve: () => void;
    const work = new Promise<void>((settle) => (resolve = settle));
    const all = this.#byKey.get(key) ?? new Set();
    this.#byKey.set(key, all.add(work));
    return () => {
      all.delete(work);
      if (all.size === 0) this.#byKey.delete(key);
      resolve();
    };
  }

  has(key: Key): boolean {
    return this.#byKey.has(key);
  }

  /** Waits for the work of one key, or of all, but not for any that begins later. */
  async settled(key?: Key): Promise<void> {
    const sets = key === undefined ? [...this.#byKey.values()] : [this.#byKey.get(key) ?? []];
    await Promise.all(sets.flatMap((all) => [...all]));
  }
}
