import { isPrincipalOwner } from '../store/owner.js';

/** Things that this process holds, by whose budget each is, and who gives way when it is full. */
export class Crowd<Item> {
  readonly #owners = new Map<Item, string>();
  readonly #byOwner = new Map<string, Set<Item>>();

  get size(): number {
    return this.#owners.size;
  }

  /** Adds the item, or makes it its owner's newest. */
  add(item: Item, owner: string): void {
    this.delete(item);
    this.#owners.set(item, owner);
    this.#byOwner.set(owner, (this.#byOwner.get(owner) ?? new Set<Item>()).add(item));
  }

  delete(item: Item): void {
    const owner = this.#owners.get(item);
    if (owner === undefined) return;
    this.#owners.delete(item);
    const own = this.#byOwner.get(owner)!;
    own.delete(item);
    if (own.size === 0) this.#byOwner.delete(owner);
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
