import { isPrincipalOwner } from '../store/owner.js';

/** Things that this process holds, by whose budget each is, and who gives way when it is full. */
export class Crowd<Item> {
  readonly #members = new Map<Item, { owner: string; bytes: number }>();
  readonly #byOwner = new Map<string, Set<Item>>();
  #bytes = 0;

  [Symbol.iterator](): Iterator<Item> {
    return this.#members.keys();
  }

  /** Adds the item, or makes it its owner's newest. */
  add(item: Item, owner: string, bytes = 0): void {
    this.delete(item);
    this.#members.set(item, { owner, bytes });
    this.#bytes += bytes;
    this.#byOwner.set(owner, (this.#byOwner.get(owner) ?? new Set<Item>()).add(item));
  }

  delete(item: Item): void {
    const member = this.#members.get(item);
    if (!member) return;
    this.#members.delete(item);
    this.#bytes -= member.bytes;
    const own = this.#byOwner.get(member.owner)!;
    own.delete(item);
    if (own.size === 0) this.#byOwner.delete(member.owner);
  }

  /** Evicts until the rest are within the limits. */
  *trim({ count, bytes }: { count: number; bytes: number }): Generator<Item> {
    while (this.#members.size > count || this.#bytes > bytes) yield this.evict();
  }

  /** Takes out the oldest of the address that has most, or failing any, of such a principal. */
  evict(): Item {
    const heaviest = { address: new Set<Item>(), principal: new Set<Item>() };
    for (const [owner, own] of this.#byOwner) {
      const kind = isPrincipalOwner(owner) ? 'principal' : 'address';
      if (own.size > heaviest[kind].size) heaviest[kind] = own;
    }
    const [oldest] = heaviest.address.size > 0 ? heaviest.address : heaviest.principal;
    this.delete(oldest!);
    return oldest!;
  }
}
