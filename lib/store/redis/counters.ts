import type { Charge, Counters, Tally, Usage } from '../contract.js';
import { isPrincipalOwner } from '../owner.js';
import { nameOf, wholeTtl } from './encoding.js';
import { inGroups, type Link } from './link.js';
import type { Shard } from './shards.js';

/** A counter's typical cost in Redis, its key and its part of the indexes included. */
const BYTES_PER_COUNTER = 400;
const INDEX = 'counters';
/** Owners differ in size, so each shard of a Cluster may hold this part of `maxCounters`. */
const PART_PER_SHARD = 1 / 16;
const MAX_LISTED = 1000;

/** Remembers when its windows end by Redis's clock, which tells them from later ones. */
class RedisTally implements Tally {
  readonly count: number;
  readonly resetAt: number;
  readonly ceilingCount: number;
  readonly ceilingResetAt: number;
  readonly overCeiling: boolean;
  readonly #windowEnds: [counter: number, ceiling: number];

  constructor(reply: unknown[], now: number) {
    const offset = now - Number(reply[0]);
    this.#windowEnds = [Number(reply[2]), Number(reply[4])];
    this.count = Number(reply[1]);
    this.resetAt = this.#windowEnds[0] + offset;
    this.ceilingCount = Number(reply[3]);
    this.ceilingResetAt = this.#windowEnds[1] + offset;
    this.overCeiling = reply.length > 5;
  }

  get windowEnds(): [counter: number, ceiling: number] {
    return this.#windowEnds;
  }
}

export class RedisCounters implements Counters {
  readonly #maxPerShard: number;

  constructor(
    private readonly link: Link,
    maxCounters: number,
  ) {
    const part = link.shards.length === 1 ? 1 : PART_PER_SHARD;
    this.#maxPerShard = Math.max(Math.ceil(maxCounters * part), 2);
  }

  async charge(charge: Charge, now: number): Promise<Tally> {
    const { link } = this;
    const { owner, session, key, limit, windowMs, ceiling } = charge;
    const names = [INDEX, counterName(owner, session, key)];
    if (ceiling) names.push(counterName(owner, undefined, ceiling.key));
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const reply = await link.run<unknown[] | 0>(link.shardOf(owner), 'charge', names, [
      finite(limit),
      wholeTtl(windowMs),
      ceiling !== undefined && finite(ceiling.limit),
      session !== undefined,
      this.#maxPerShard,
    ]);
    if (Array.isArray(reply)) return new RedisTally(reply, now);
    // Evicting would hand some caller a fresh budget. Refused, this one is counted locally.
    throw link.unavailable(`it holds ${this.#maxPerShard} counters (maxCounters)`);
  }

  async refund({ owner, session, key, limit, ceiling }: Charge, tally: Tally): Promise<void> {
    if (tally.overCeiling) return;
    const { windowEnds } = tally as RedisTally;
    const names = [counterName(owner, session, key)];
    if (ceiling && tally.count <= limit) names.push(counterName(owner, undefined, ceiling.key));
    const shard = this.link.shardOf(owner);
    await Promise.all(
      names.map((name, at) => this.link.run(shard, 'refund', [INDEX, name], [windowEnds[at]])),
    );
  }

  async dropSession(owner: string | undefined, session: string): Promise<void> {
    const { link } = this;
    const index = sessionIndex(owner, session);
    const start = owner === undefined ? '' : `counter:${nameOf(owner).slice(0, -1)}`;
    const dropIn = async (shard: Shard) => {
      const names = (await this.#list(shard, index, 0)).filter((name) => name.startsWith(start));
      await inGroups(names, (name) => link.run(shard, 'dropCounter', [INDEX, name, index], [true]));
    };
    await Promise.all((owner === undefined ? link.shards : [link.shardOf(owner)]).map(dropIn));
  }

  async usage(): Promise<Usage> {
    const { link } = this;
    const counts = link.shards.map((shard) => link.run(shard, 'countCounters', [INDEX]));
    const entries = (await Promise.all(counts)).reduce<number>((sum, n) => sum + Number(n), 0);
    return { entries, bytes: entries * BYTES_PER_COUNTER };
  }

  /** Leaves the sessions' indexes to expire: they only name keys to delete. */
  async clear(): Promise<void> {
    const clearIn = async (shard: Shard) => {
      for (let names; (names = await this.#list(shard, INDEX, MAX_LISTED)).length > 0;) {
        await Promise.all(names.map((name) => this.link.run(shard, 'dropCounter', [INDEX, name])));
      }
    };
    await Promise.all(this.link.shards.map(clearIn));
  }

  /** A limit of 0 lists all. */
  async #list(shard: Shard, index: string, limit: number): Promise<string[]> {
    return (await this.link.run<Buffer[]>(shard, 'listCounters', [index], [limit])).map(String);
  }
}

function counterName(owner: string, session: string | undefined, key: string): string {
  return `counter:${nameOf(owner, session, key)}`;
}

/** Owners with no principal share one index for each session, so that it is found without them. */
function sessionIndex(owner: string | undefined, session: string): string {
  const principal = owner !== undefined && isPrincipalOwner(owner) ? owner : undefined;
  return `counters:${nameOf(principal, session)}`;
}

/** JSON has no infinity. */
function finite(limit: number): number {
  return Math.min(limit, Number.MAX_SAFE_INTEGER);
}
