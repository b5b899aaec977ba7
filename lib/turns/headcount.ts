import { LEASE_MS } from '../answer/lease.js';
import { Upkeep } from '../answer/upkeep.js';
import type { Core } from '../registry/core.js';
import type { Fields, Records } from '../store/contract.js';
import { keyOf } from './line.js';
import type { TurnSettings } from './options.js';

interface Count {
  records: Records;
  owner: string;
  key: string;
  running: number;
}

/**
 * Counts an owner's turns over all instances. Each instance writes its own count to its own field
 * of one record, so that the next write repairs a lost one, and a dead instance's can be ignored.
 */
export class Headcount {
  /** A count stays here until the store has been told that it is 0. */
  readonly #counts = new Map<string, Count>();

  constructor(private readonly core: Core) {}

  /** Resolves to the way to give it back, which never rejects, or to undefined at the limit. */
  async take(settings: TurnSettings, owner: string): Promise<(() => Promise<void>) | undefined> {
    const { records, name, maxTurnsPerPrincipal } = settings;
    const key = keyOf('count', name, owner);
    const count = this.#counts.get(key) ?? { records, owner, key, running: 0 };
    if (count.running >= maxTurnsPerPrincipal) return undefined;
    this.#counts.set(key, count);
    const room = maxTurnsPerPrincipal - (count.running += 1);
    const giveBack = async () => {
      count.running -= 1;
      await this.#save(count).catch(() => {});
    };

    let fits = false;
    try {
      fits = await this.#othersFit(count, await this.#save(count), room);
      return fits ? giveBack : undefined;
    } finally {
      if (!fits) await giveBack();
    }
  }

  renew(): void {
    for (const count of this.#counts.values()) this.#save(count).catch(() => {});
  }

  get idle(): boolean {
    return this.#counts.size === 0;
  }

  async #othersFit({ records, owner, key }: Count, fields: Fields, room: number) {
    const { core } = this;
    const sumOf = (instances: string[]) =>
      instances.reduce((sum, id) => sum + Number(fields[id]), 0);
    const others = Object.keys(fields).filter((id) => id !== core.instanceId);
    if (sumOf(others) <= room) return true;

    const { pulse } = core.part(Upkeep);
    const rounds = await Promise.all(others.map((id) => pulse.roundOf(id)));
    const dead = others.filter((_, at) => rounds[at] === undefined);
    if (dead.length > 0)
      await records.write(owner, key, { remove: dead, ttlMs: LEASE_MS }, core.now());
    return sumOf(others) - sumOf(dead) <= room;
  }

  /** Resolves to the counts of all instances. */
  async #save(count: Count): Promise<Fields> {
    const { store, instanceId, now } = this.core;
    const { records, owner, key, running } = count;
    const own = running > 0 ? { set: { [instanceId]: running } } : { remove: [instanceId] };
    const written =
      store.shared && (await records.write(owner, key, { ...own, ttlMs: LEASE_MS }, now()));
    const told = running === 0 && count.running === 0;
    if (told && this.#counts.get(key) === count) this.#counts.delete(key);
    return written && written.outcome === 'written' ? written.fields : {};
  }
}
