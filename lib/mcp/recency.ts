interface Link<Item> {
  item: Item;
  older: Link<Item> | undefined;
  newer: Link<Item> | undefined;
}

/** Items in order of last use. Unlike an LRU cache, it never drops one by itself. */
export class Recency<Item> {
  readonly #links = new Map<Item, Link<Item>>();
  #oldest: Link<Item> | undefined;
  #newest: Link<Item> | undefined;

  get size(): number {
    return this.#links.size;
  }

  /** Adds the item, or moves it, to the newest place. */
  use(item: Item): void {
    let link = this.#links.get(item);
    if (link) this.#unlink(link);
    else this.#links.set(item, (link = { item, older: undefined, newer: undefined }));
    link.older = this.#newest;
    link.newer = undefined;
    if (this.#newest) this.#newest.newer = link;
    else this.#oldest = link;
    this.#newest = link;
  }

  delete(item: Item): void {
    const link = this.#links.get(item);
    if (link) this.#unlink(link);
    this.#links.delete(item);
  }

  oldest(matches: (item: Item) => boolean = () => true): Item | undefined {
    let link = this.#oldest;
    while (link && !matches(link.item)) link = link.newer;
    return link?.item;
  }

  #unlink({ older, newer }: Link<Item>): void {
    if (older) older.newer = newer;
    else this.#oldest = newer;
    if (newer) newer.older = older;
    else this.#newest = older;
  }
}
