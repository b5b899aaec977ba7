import { isPrincipalOwner } from '../owner.js';
import { Heap } from './heap.js';
import { type Entry, Holding } from './holding.js';

/** More than one, so that expired entries leave faster than new ones arrive. */
const RECLAIMS_PER_WRITE = 2;

export interface ShareOptions<Item> {
  limit: number;
  principalsFirst?: boolean | undefined;
  /** Owners no heavier than this count as equal, and give way least recently written first. */
  equalUpTo?: number;
  onRemove?: (entry: Item) => void;
}

/** The owners of one kind, heaviest first, and the evictable weight of them all. */
interface Ranking<Item extends Entry> {
  heap: Heap<Holding<Item>>;
  weight: number;
}

/** A bounded set of expiring entries, in which the heaviest owner loses entries first. */
export class Share<Item extends Entry> {
  readonly #options: ShareOptions<Item>;
  readonly #holdings = new Map<string, Holding<Item>>();
  readonly #byExpiry = new Heap<Item>();
  readonly #principals: Ranking<Item> = { heap: new Heap(), weight: 0 };
  readonly #others: Ranking<Item> = { heap: new Heap(), weight: 0 };
  #pinnedWeight = 0;
  #writes = 0;

  constructor(options: ShareOptions<Item>) {
    this.#options = options;
  }

  get size(): number {
    return this.#byExpiry.size;
  }

  get weight(): number {
    return this.#pinnedWeight + this.#principals.weight + this.#others.weight;
  }

  get pinnedWeight(): number {
    return this.#pinnedWeight;
  }

  holdingOf(owner: string): Holding<Item> | undefined {
    return this.#holdings.get(owner);
  }

  holdings(): Iterable<Holding<Item>> {
    return this.#holdings.values();
  }

  /** Removes the entry if it has expired. */
  unexpired(entry: Item | undefined, now: number): Item | undefined {
    if (entry === undefined || entry.expiresAt > now) return entry;
    this.remove(entry);
    return undefined;
  }

  /** Whether eviction could make room for `weight`, in place of `replaced`. */
  canHold(owner: string, weight: number, replaced: Item | undefined, now: number): boolean {
    const mayEvictPrincipals = !this.#options.principalsFirst || isPrincipalOwner(owner);
    const released = replaced?.pinned ? replaced.weight : 0;
    const fits = () =>
      this.#pinnedWeight - released + (mayEvictPrincipals ? 0 : this.#principals.weight) + weight <=
      this.#options.limit;
    while (!fits()) if (!this.reclaimOne(now)) return false;
    return true;
  }

  /** Whether `weight` fits once expired entries have left, with nothing evicted. */
  makeRoomByExpiry(weight: number, now: number): boolean {
    while (this.weight + weight > this.#options.limit) if (!this.reclaimOne(now)) return false;
    return true;
  }

  /** Adds the entry as its owner's newest, and first evicts others to make room. */
  add(owner: string, entry: Item, now: number): void {
    this.#makeRoom(entry.weight, now);
    this.#attach(owner, entry);
  }

  /** Puts `entry` in the place of one with the same key, without telling `onRemove`. */
  replace(replaced: Item, entry: Item, now: number): void {
    const { holding } = replaced;
    this.#detach(replaced);
    this.add(holding.owner, entry, now);
    this.#dismissIfEmpty(holding);
  }

  /**
   * Adds or replaces an entry that can grow large. It counts against its owner before anything is
   * evicted, so it may itself be what goes. A `spared` one stays, over the limit if need be.
   */
  grow(owner: string, replaced: Item | undefined, entry: Item, now: number, spared: boolean): void {
    if (replaced) this.#detach(replaced);
    this.#attach(owner, entry);
    this.#makeRoom(0, now, spared ? entry : undefined);
  }

  remove(entry: Item): void {
    this.#detach(entry);
    this.#dismissIfEmpty(entry.holding);
    this.#options.onRemove?.(entry);
  }

  /** Removes one expired entry, if there is any. */
  reclaimOne(now: number): boolean {
    const first = this.#byExpiry.first;
    return first !== undefined && this.unexpired(first, now) === undefined;
  }

  reclaimAll(now: number): void {
    while (this.reclaimOne(now));
  }

  #makeRoom(weight: number, now: number, spared?: Item): void {
    for (let done = 0; done < RECLAIMS_PER_WRITE; done += 1) if (!this.reclaimOne(now)) break;
    while (!this.makeRoomByExpiry(weight, now)) {
      const victim = this.#heaviest()?.nextToEvict();
      if (!victim || victim === spared) return;
      this.remove(victim);
    }
  }

  #heaviest(): Holding<Item> | undefined {
    // Owners with no principal cost nothing to invent, so against a principal they weigh as one.
    const principal = this.#principals.heap.first;
    const toMatch = this.#options.principalsFirst ? 1 : (principal?.weight ?? 0);
    return this.#others.weight >= toMatch ? this.#others.heap.first : principal;
  }

  #attach(owner: string, entry: Item): void {
    const holding = this.#holdings.get(owner) ?? this.#admit(owner);
    entry.holding = holding;
    holding.append(entry);
    holding.lastWrite = ++this.#writes;
    this.#byExpiry.add(entry, entry.expiresAt);
    this.#weigh(holding, entry, entry.weight);
  }

  #admit(owner: string): Holding<Item> {
    const holding = new Holding<Item>(owner);
    this.#holdings.set(owner, holding);
    this.#rankingOf(holding).heap.add(holding, Infinity);
    return holding;
  }

  #dismissIfEmpty(holding: Holding<Item>): void {
    if (!holding.empty || this.#holdings.get(holding.owner) !== holding) return;
    this.#holdings.delete(holding.owner);
    this.#rankingOf(holding).heap.remove(holding);
  }

  #detach(entry: Item): void {
    entry.holding.unlink(entry);
    this.#byExpiry.remove(entry);
    this.#weigh(entry.holding, entry, -entry.weight);
  }

  #weigh(holding: Holding<Item>, entry: Item, change: number): void {
    const ranking = this.#rankingOf(holding);
    if (entry.pinned) {
      holding.pinnedWeight += change;
      this.#pinnedWeight += change;
    } else {
      holding.weight += change;
      ranking.weight += change;
    }
    const weight = Math.max(holding.weight, this.#options.equalUpTo ?? 0);
    ranking.heap.reorder(holding, -weight, holding.lastWrite);
  }

  #rankingOf(holding: Holding<Item>): Ranking<Item> {
    return holding.isPrincipal ? this.#principals : this.#others;
  }
}
