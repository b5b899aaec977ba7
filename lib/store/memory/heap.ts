export interface HeapItem {
  heapIndex: number;
}

/** A binary heap whose items know their place, so that any of them can move or leave. */
export class Heap<Item extends HeapItem> {
  readonly #items: Item[] = [];
  readonly #precedes: (a: Item, b: Item) => boolean;

  constructor(precedes: (a: Item, b: Item) => boolean) {
    this.#precedes = precedes;
  }

  get first(): Item | undefined {
    return this.#items[0];
  }

  get size(): number {
    return this.#items.length;
  }

  add(item: Item): void {
    item.heapIndex = this.#items.push(item) - 1;
    this.reorder(item);
  }

  remove(item: Item): void {
    const last = this.#items.pop();
    if (last === undefined || last === item) return;
    last.heapIndex = item.heapIndex;
    this.reorder(last);
  }

  /** Restores the order after an item's priority has changed. */
  reorder(item: Item): void {
    const items = this.#items;
    let index = item.heapIndex;
    while (index > 0) {
      const parent = items[(index - 1) >> 1]!;
      if (!this.#precedes(item, parent)) break;
      index = this.#move(parent, index);
    }
    for (let left = 2 * index + 1; left < items.length; left = 2 * index + 1) {
      let child = items[left]!;
      if (left + 1 < items.length && this.#precedes(items[left + 1]!, child)) {
        child = items[left + 1]!;
      }
      if (!this.#precedes(child, item)) break;
      index = this.#move(child, index);
    }
    this.#move(item, index);
  }

  /** Returns the place that the item left. */
  #move(item: Item, index: number): number {
    const vacated = item.heapIndex;
    this.#items[index] = item;
    item.heapIndex = index;
    return vacated;
  }
}
