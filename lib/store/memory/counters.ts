import type { Charge, CounterName, Counters, Tally, Usage } from '../contract.js';
import { isPrincipalOwner, keyWithin } from '../owner.js';
import { Entry } from './holding.js';
import { Share } from './share.js';
import { bytesOfText } from './text.js';

/** What a counter costs on the heap, with its part of the indexes. Longer ids add to it. */
const BYTES_PER_COUNTER = 400;
const USUAL_ID_BYTES = 160;

let windowsOpened = 0;

class Counter extends Entry {
  readonly window = ++windowsOpened;
  count = 0;
  refusals = 0;
  readonly weight: number;

  constructor(owner: string, key: string, expiresAt: number) {
    super(key, expiresAt);
    const idBytes = bytesOfText(owner) + bytesOfText(key);
    this.weight = BYTES_PER_COUNTER + Math.max(0, idBytes - USUAL_ID_BYTES);
  }

  get pinned(): boolean {
    return false;
  }
  get lastResort(): boolean {
    return false;
  }
}

/** Outlasts its owner's other counters, so that rotating agent ids cannot push it out. */
class Ceiling extends Counter {
  override get lastResort(): boolean {
    return true;
  }
}

export class MemoryCounters implements Counters {
  readonly #counters: Share<Counter>;
  /** Never let fill past its limit, so nothing is evicted from it. */
  readonly #quotas: Share<Counter>;

  constructor(maxEntries: number) {
    const limit = maxEntries * BYTES_PER_COUNTER;
    // A caller with one agent holds two entries. Evicting the agent's counter from every such
    // caller before any ceiling would leave a full store with no limit per agent.
    this.#counters = new Share({ limit, equalUpTo: 2 * BYTES_PER_COUNTER });
    this.#quotas = new Share({ limit });
  }

  async charge(charge: Charge, now: number): Promise<Tally> {
    const { owner, cost, limit, windowMs, ceiling, quota } = charge;
    const key = keyOf(charge);
    const resetAt = now + windowMs;
    const held = this.#counters.holdingOf(owner);
    const find = (name: string) =>
      this.#counters.unexpired(held?.find(name), now) ??
      this.#quotas.unexpired(this.#quotas.holdingOf(owner)?.find(name), now);
    let counter = find(key);
    let total = ceiling && find(ceiling.key);

    const count = (counter?.count ?? 0) + cost;
    const refusals = counter?.refusals ?? 0;
    const overCeiling = ceiling !== undefined && (total?.count ?? 0) + cost > ceiling.limit;
    if (!overCeiling && count > limit) {
      if (counter) counter.refusals += 1;
    } else if (!overCeiling && cost > 0) {
      if (ceiling) {
        total ??= this.#open(owner, new Ceiling(owner, ceiling.key, resetAt), quota, now);
        total.count += cost;
      }
      counter ??= this.#open(owner, new Counter(owner, key, resetAt), quota && !ceiling, now);
      counter.count = count;
    }
    return {
      count,
      refusals,
      resetAt: counter?.expiresAt ?? resetAt,
      ceilingCount: total?.count ?? 0,
      ceilingResetAt: total?.expiresAt ?? resetAt,
      overCeiling,
      windows: [counter?.window ?? 0, total?.window ?? 0],
    };
  }

  async refund(charge: Charge, windows: Tally['windows'], amount: number): Promise<void> {
    const keys = charge.ceiling ? [keyOf(charge), charge.ceiling.key] : [keyOf(charge)];
    for (const share of this.#shares) {
      for (const [level, key] of keys.entries()) {
        const counter = share.holdingOf(charge.owner)?.find(key);
        if (!counter || counter.window !== windows[level]) continue;
        counter.count -= amount;
        if (counter.count <= 0) share.remove(counter);
      }
    }
  }

  async dropSession(owner: string | undefined, session: string): Promise<void> {
    const prefix = keyOf({ session, key: '' });
    const inSession = (key: string) => key.startsWith(prefix);
    if (owner !== undefined) return this.#drop(owner, inSession);
    for (const holding of this.#counters.holdings()) {
      if (!isPrincipalOwner(holding.owner)) dropFrom(this.#counters, holding, inSession);
    }
  }

  async drop(owner: string, matches: (counter: CounterName) => boolean): Promise<void> {
    this.#drop(owner, (key) => matches(nameOf(key)));
  }

  async usage(now: number): Promise<Usage> {
    for (const share of this.#shares) share.reclaimAll(now);
    const [counters, quotas] = [this.#counters, this.#quotas];
    return { entries: counters.size + quotas.size, bytes: counters.weight + quotas.weight };
  }

  clear(): void {
    for (const share of this.#shares) share.reclaimAll(Infinity);
  }

  get #shares(): Share<Counter>[] {
    return [this.#counters, this.#quotas];
  }

  /** A quota that finds no room among the quotas is kept as an ordinary counter. */
  #open(owner: string, counter: Counter, quota: boolean | undefined, now: number): Counter {
    const fits = quota && this.#quotas.makeRoomByExpiry(counter.weight, now);
    (fits ? this.#quotas : this.#counters).add(owner, counter, now);
    return counter;
  }

  #drop(owner: string, matches: (key: string) => boolean): void {
    for (const share of this.#shares) dropFrom(share, share.holdingOf(owner) ?? [], matches);
  }
}

function dropFrom(
  share: Share<Counter>,
  counters: Iterable<Counter>,
  matches: (key: string) => boolean,
): void {
  for (const counter of counters) if (matches(counter.key)) share.remove(counter);
}

function keyOf({ session, key }: CounterName): string {
  return session === undefined ? key : keyWithin(session, key);
}

/** A key starts with a letter, so one that starts with a number has a session. */
function nameOf(key: string): CounterName {
  const length = Number.parseInt(key, 10);
  if (Number.isNaN(length)) return { session: undefined, key };
  const start = key.indexOf(':') + 1;
  return { session: key.slice(start, start + length), key: key.slice(start + length) };
}
