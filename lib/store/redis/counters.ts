import { inSlices } from '../../in-slices.js';
import type { Charge, CounterName, Counters, Tally, Usage } from '../contract.js';
import { isPrincipalOwner } from '../owner.js';
import { nameOf, ownerPrefix, wholeTtl } from './encoding.js';
import type { Link } from './link.js';
import type { Shard } from './shards.js';

/** A counter's typical cost in Redis, its key and its part of the indexes included. */
const BYTES_PER_COUNTER = 400;
const COUNTER = 'counter:';
/** Each counter is listed in one of these, and each may hold `maxCounters`. */
const INDEXES = ['counters', 'quotas'] as const;
/** Owners differ in size, so each shard of a Cluster may hold this part of `maxCounters`. */
const PART_PER_SHARD = 1 / 16;

export class RedisCounters implements Counters {
  readonly #maxPerShard: number;

  constructor(
    private readonly link: Link,
    maxCounters: number,
  ) {
    const part = link.shards.length === 1 ? 1 : PART_PER_SHARD;
    this.#maxPerShard = Math.max(Math.ceil(maxCounters * part), 2);
  }

  charge(charge: Charge, now: number): Promise<Tally> {
    return this.#charge('charge', [], charge, now);
  }

  /** Takes `cost` as a total that is kept elsewhere, under `source`, and charges what is new of it. */
  chargeUpTo(source: string, charge: Charge, now: number): Promise<Tally> {
    return this.#charge('chargeUpTo', [chargedName(source)], charge, now);
  }

  async refund(charge: Charge, windows: Tally['windows'], amount: number): Promise<void> {
    const { owner, session, key, ceiling } = charge;
    const names = [counterName(owner, session, key)];
    if (ceiling) names.push(counterName(owner, undefined, ceiling.key));
    const shard = this.link.shardOf(owner);
    const refunds = names.map((name, at) =>
      this.link.run(shard, 'refund', [name, ...INDEXES], [INDEXES.length, windows[at], amount]),
    );
    await Promise.all(refunds);
  }

  async dropSession(owner: string | undefined, session: string): Promise<void> {
    await this.link.settled(owner);
    const shards = owner === undefined ? this.link.shards : [this.link.shardOf(owner)];
    await Promise.all(
      shards.map((shard) => this.#drop(shard, sessionCounters(owner, session), owner)),
    );
  }

  async drop(owner: string, matches: (counter: CounterName) => boolean): Promise<void> {
    await this.link.settled(owner);
    const shard = this.link.shardOf(owner);
    await Promise.all(INDEXES.map((index) => this.#drop(shard, index, owner, matches)));
  }

  async usage(): Promise<Usage> {
    const { link } = this;
    const counts = await Promise.all(
      link.shards.flatMap((shard) =>
        INDEXES.map((index) => link.run(shard, 'countCounters', [index])),
      ),
    );
    const entries = counts.reduce<number>((sum, count) => sum + Number(count), 0);
    return { entries, bytes: entries * BYTES_PER_COUNTER };
  }

  async #charge(operation: string, names: string[], charge: Charge, now: number): Promise<Tally> {
    const { link } = this;
    const { owner, session, key, cost, limit, windowMs, ceiling, quota } = charge;
    const topIndex = INDEXES[quota ? 1 : 0];
    names.push(ceiling ? INDEXES[0] : topIndex, counterName(owner, session, key));
    if (ceiling) names.push(topIndex, counterName(owner, undefined, ceiling.key));
    if (session !== undefined) names.push(sessionCounters(owner, session));
    const reply = await link.run<Buffer | 0>(link.shardOf(owner), operation, names, [
      cost,
      finite(limit),
      wholeTtl(windowMs),
      ceiling !== undefined && finite(ceiling.limit),
      session !== undefined,
      this.#maxPerShard,
    ]);
    // Evicting would hand some caller a fresh budget. Refused, this one is counted locally.
    if (typeof reply !== 'object') {
      const where = link.shards.length === 1 ? 'it' : 'one shard';
      throw link.servers.full(
        `${where} holds as many counters as maxCounters allows, ${this.#maxPerShard}`,
      );
    }
    const figure = (at: number) => reply.readDoubleLE(8 * at);
    return {
      count: figure(0),
      refusals: figure(1),
      resetAt: now + figure(2),
      ceilingCount: figure(3),
      ceilingResetAt: now + figure(4),
      overCeiling: figure(5) === 1,
      windows: [figure(6), figure(7)],
    };
  }

  /** Deletes the counters that an index lists, of one owner or of all, a page at a time. */
  async #drop(
    shard: Shard,
    index: string,
    owner: string | undefined,
    matches?: (counter: CounterName) => boolean,
  ): Promise<void> {
    const { link } = this;
    const start = owner === undefined ? '' : COUNTER + ownerPrefix(owner);
    const indexes = [...new Set([...INDEXES, index])];
    let cursor = '0';
    do {
      const [next, page] = await link.run<[Buffer, Buffer[]]>(
        shard,
        'scanCounters',
        [index],
        [cursor, start],
      );
      const names = page.map(String).filter((name) => matches?.(parseName(name)) ?? true);
      await inSlices(names, (name) =>
        link.run(shard, 'dropCounter', [name, ...indexes], [indexes.length]),
      );
      cursor = String(next);
    } while (cursor !== '0');
  }
}

/** Holds how much of a total has been charged by `chargeUpTo`. */
export function chargedName(source: string): string {
  return `charged:${source}`;
}

function counterName(owner: string, session: string | undefined, key: string): string {
  return COUNTER + nameOf(owner, session, key);
}

function parseName(name: string): CounterName {
  const [, session, key] = JSON.parse(name.slice(COUNTER.length)) as [
    string,
    string | null,
    string,
  ];
  return { session: session ?? undefined, key };
}

/** Owners with no principal share one index for each session, so that it is found without them. */
function sessionCounters(owner: string | undefined, session: string): string {
  const principal = owner !== undefined && isPrincipalOwner(owner) ? owner : undefined;
  return `counters:${nameOf(principal, session)}`;
}

/** JSON has no infinity. */
function finite(limit: number): number {
  return Math.min(limit, Number.MAX_SAFE_INTEGER);
}
