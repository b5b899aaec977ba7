import type { Charge, Counters, Tally, Usage } from '../contract.js';
import { isPrincipalOwner } from '../owner.js';
import { CHARGE, CLEAR, COUNT, DROP_SESSION, REFUND } from './counter-scripts.js';
import { nameOf } from './encoding.js';
import type { Link } from './link.js';
import { wholeTtl } from './script.js';
import type { Shard } from './shard.js';

/** A counter's typical cost in Redis, its key and its part of the indexes included. */
const BYTES_PER_COUNTER = 400;
/** Keeps one script to a millisecond or two. */
const MAX_BATCH = 128;
const VALUES_PER_TALLY = 5;

interface Waiting {
  charge: Charge;
  now: number;
  resolve: (tally: Tally) => void;
  reject: (error: unknown) => void;
}

/** Charges made in one turn of the event loop share a command, which is most of their cost. */
export class RedisCounters implements Counters {
  readonly #link: Link;
  readonly #maxCounters: string;
  readonly #batches = new Map<Shard, Waiting[]>();
  #flushScheduled = false;

  constructor(link: Link, maxCounters: number) {
    this.#link = link;
    this.#maxCounters = String(maxCounters);
  }

  charge(charge: Charge, now: number): Promise<Tally> {
    return new Promise((resolve, reject) => {
      const shard = this.#link.shardOf(charge.owner);
      let batch = this.#batches.get(shard);
      if (!batch) this.#batches.set(shard, (batch = []));
      if (batch.push({ charge, now, resolve, reject }) === MAX_BATCH) this.#send(shard, batch);
      if (!this.#flushScheduled) setImmediate(() => this.#flush());
      this.#flushScheduled = true;
    });
  }

  async refund({ owner, session, key, limit, ceiling }: Charge, tally: Tally): Promise<void> {
    if (tally.overCeiling) return;
    const ids = [nameOf(owner, session, key)];
    if (ceiling && tally.count <= limit) ids.push(nameOf(owner, undefined, ceiling.key));
    await this.#link.run(this.#link.shardOf(owner), REFUND, ids);
  }

  dropSession(owner: string | undefined, session: string): Promise<void> {
    const idPrefix = owner === undefined ? '' : nameOf(owner).slice(0, -1);
    const input = { session: sessionName(owner, session), idPrefix };
    return this.#link.runToEnd(this.#link.shardsOf(owner), DROP_SESSION, input);
  }

  async usage(): Promise<Usage> {
    const link = this.#link;
    const counts = await Promise.all(link.shards.map((shard) => link.run(shard, COUNT, {})));
    const entries = counts.reduce<number>((sum, count) => sum + Number(count), 0);
    return { entries, bytes: entries * BYTES_PER_COUNTER };
  }

  clear(): Promise<void> {
    return this.#link.runToEnd(this.#link.shards, CLEAR, {});
  }

  #flush(): void {
    this.#flushScheduled = false;
    for (const [shard, batch] of this.#batches) this.#send(shard, batch);
  }

  #send(shard: Shard, batch: Waiting[]): void {
    this.#batches.delete(shard);
    const input: unknown[] = [];
    for (const { charge } of batch) {
      const { owner, session, key, limit, windowMs, ceiling } = charge;
      input.push(
        nameOf(owner, session, key),
        session !== undefined && sessionName(owner, session),
        limit,
        wholeTtl(windowMs),
        ceiling !== undefined && nameOf(owner, undefined, ceiling.key),
        ceiling !== undefined && ceiling.limit,
      );
    }
    this.#link.run<unknown[]>(shard, CHARGE, input, [this.#maxCounters]).then(
      (tallies) => batch.forEach((each, at) => this.#answer(each, tallies, at * VALUES_PER_TALLY)),
      (error: unknown) => batch.forEach(({ reject }) => reject(error)),
    );
  }

  #answer({ now, resolve, reject }: Waiting, tallies: unknown[], at: number): void {
    const count = Number(tallies[at]);
    // Evicting would hand some caller a fresh budget. Refused, this one is counted locally.
    if (count === 0) {
      return reject(this.#link.unavailable(`it holds ${this.#maxCounters} counters (maxCounters)`));
    }
    resolve({
      count,
      resetAt: now + Math.max(Number(tallies[at + 1]), 1),
      ceilingCount: Number(tallies[at + 2]),
      ceilingResetAt: now + Math.max(Number(tallies[at + 3]), 1),
      overCeiling: Number(tallies[at + 4]) === 1,
    });
  }
}

/** Holders with no principal share one list for each session, so that it can be found without them. */
function sessionName(owner: string | undefined, session: string): string {
  return nameOf(owner !== undefined && isPrincipalOwner(owner) ? owner : undefined, session);
}
