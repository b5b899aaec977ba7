import { isPrincipalOwner } from '../store/owner.js';

interface Holding<Item> {
  items: Set<Item>;
  bytes: number;
  losesLast: boolean;
}

/** Things that this process holds, by whose budget each is, and who gives way when it is full. */
export class Crowd<Item> {
  readonly #members = new Map<Item, { owner: string; bytes: number }>();
  readonly #byOwner = new Map<string, Holding<Item>>();
  #bytes = 0;

  /** With `principalsFirst`, a principal loses nothing while anyone else holds something. */
  constructor(private readonly principalsFirst = true) {}

  /** Oldest first. */
  [Symbol.iterator](): Iterator<Item> {
    return this.#members.keys();
  }

  /** Adds the item, or makes it its owner's newest. */
  add(item: Item, owner: string, bytes = 1): void {
    this.delete(item);
    this.#members.set(item, { owner, bytes });
    this.#bytes += bytes;
    const losesLast = this.principalsFirst && isPrincipalOwner(owner);
    const own = this.#byOwner.get(owner) ?? { items: new Set<Item>(), bytes: 0, losesLast };
    this.#byOwner.set(owner, own);
    own.items.add(item);
    own.bytes += bytes;
  }

  delete(item: Item): void {
    const member = this.#members.get(item);
    if (!member) return;
    this.#members.delete(item);
    this.#bytes -= member.bytes;
    const own = this.#byOwner.get(member.owner)!;
    own.items.delete(item);
    own.bytes -= member.bytes;
    if (own.items.size === 0) this.#byOwner.delete(member.owner);
  }

  /** Evicts until the rest are within the limits. */
  *trim({ count = Infinity, bytes }: { count?: number; bytes: number }): Generator<Item> {
    while (this.#members.size > count || this.#bytes > bytes) yield this.evict();
  }

  /** Takes out the oldest of the owner that holds most. */
  evict(): Item {
    let loser: Holding<Item> | undefined;
    for (const own of this.#byOwner.values()) {
      if (!loser || (own.losesLast === loser.losesLast ? own.bytes > loser.bytes : loser.losesLast))
        loser = own;
    }
    const [oldest] = loser!.items;
    this.delete(oldest!);
    return oldest!;
  }
}
