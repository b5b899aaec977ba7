import { Pending } from '../../pending.js';
import type { StoreUnavailableError } from '../contract.js';
import { Bulk, type Operation, TooLarge } from './bulk.js';
import type { Argument, Driver } from './client.js';
import { asArgument, newVersion } from './encoding.js';
import { PIECE_BYTES, SMALL_BYTES, TOO_LARGE } from './lua/bulk.js';
import { BATCH, type Script } from './lua/script.js';
import { Servers } from './servers.js';
import { hashOf, type Shard, shardAt, shardsFor } from './shards.js';

/** This keeps one command to a millisecond or two, unless a single operation takes longer. */
const MAX_BATCH_OPERATIONS = 128;
/** Against the limit on what is under way, a batch counts as at least one operation for so many. */
const BYTES_PER_OPERATION = 2048;
/** The longest that a batch waits for the answer to the one before it. */
const MAX_HOLD_MS = 2;

/** Operations in a row that differ only in their keys and values. Redis decodes it once. */
type Series = [name: string, times: number, keys: number, values: number, readonly unknown[]];

type Reply = [results: never[], failures: [at: number, reason: Buffer][]];

interface Batch {
  keys: string[];
  series: Series[];
  values: Argument[];
  bytes: number;
  hold?: NodeJS.Timeout;
  onSettled: () => void;
  callers: { resolve: (result: never) => void; reject: (error: unknown) => void }[];
}

/**
 * Sends a shard's operations in batches, since a command costs both ends far more than an operation.
 * A batch gathers for one turn of the event loop, or until the one before it has been answered.
 */
export class Link {
  readonly shards: readonly Shard[];
  readonly servers: Servers;
  readonly #database: string;
  readonly #bulk: Bulk;
  readonly #batches = new Map<Shard, Batch>();
  /** The latest batch of each shard, while Redis has yet to answer it. */
  readonly #underWay = new Map<Shard, Batch>();
  readonly #unsettled = new Pending<Shard>();

  constructor(
    driver: Driver,
    prefix: string,
    readonly timeoutMs: number,
  ) {
    this.shards = shardsFor(prefix, driver.isCluster);
    this.servers = new Servers(driver, this.shards, timeoutMs);
    this.#database = String(driver.database);
    this.#bulk = new Bulk(timeoutMs);
  }

  get closed(): boolean {
    return this.servers.closed;
  }

  shardOf(owner: string): Shard {
    const { shards } = this;
    return shards[shards.length === 1 ? 0 : hashOf(owner) % shards.length]!;
  }

  /** Runs a function of `lua/` on the shard's keys of these names. No parameter may be undefined. */
  run<Result>(
    shard: Shard,
    name: string,
    keys: readonly string[],
    parameters: readonly unknown[] = [],
    values: readonly Argument[] = [],
  ): Promise<Result> {
    const operation = { name, keys, parameters, values };
    const inBulk = (bytes: number) =>
      this.#bulk.run<Result>(operation, bytes, (each) => this.enqueue(shard, each));
    const bytes = lengthOf(values);
    if (bytes > SMALL_BYTES) return inBulk(bytes);
    return this.enqueue<Result>(shard, operation).catch((error: unknown) => {
      if (error instanceof TooLarge) return inBulk(error.bytes);
      throw error;
    });
  }

  /** Like `run`, but it never waits behind bulk, and so is only for what has a bound of its own. */
  enqueue<Result>(shard: Shard, operation: Operation): Promise<Result> {
    const { name, keys, parameters, values } = operation;
    const outage = this.servers.outageAt(shard);
    if (outage) return Promise.reject(outage);

    const batch = this.#batchFor(shard);
    const latest = batch.series.at(-1);
    if (latest && continues(latest, operation)) latest[1] += 1;
    else batch.series.push([name, 1, keys.length, values.length, parameters]);
    for (const key of keys) batch.keys.push(shard.root + key);
    for (const value of values) batch.values.push(asArgument(value));
    batch.bytes += lengthOf(values);
    return new Promise((resolve, reject) => {
      const full = batch.callers.push({ resolve, reject }) === MAX_BATCH_OPERATIONS;
      if (full || batch.bytes >= PIECE_BYTES) void this.#send(shard, batch);
    });
  }

  /**
   * Waits for the operations that have begun, of one owner or of all. One that is large, or that is
   * sent again, could otherwise take effect after a later one.
   */
  async settled(owner?: string): Promise<void> {
    await this.#unsettled.settled(owner === undefined ? undefined : this.shardOf(owner));
    await this.#bulk.byOwner.settled(owner);
  }

  /** Runs a script by itself. The keys are whole names, which share one hash tag. */
  evaluate<Result>(job: Script, keys: string[], args: Argument[] = []): Promise<Result> {
    return this.servers.run(shardAt(keys[0]!), job, keys, args);
  }

  #batchFor(shard: Shard): Batch {
    const open = this.#batches.get(shard);
    if (open) return open;
    // The root is a key that never exists. Declaring it beside real keys makes a slot that is
    // migrating answer TRYAGAIN, so that no script sees only some of its keys.
    const keys = [shard.root];
    const onSettled = this.#unsettled.begin(shard);
    const batch: Batch = { keys, series: [], values: [], bytes: 0, callers: [], onSettled };
    this.#batches.set(shard, batch);
    const send = () => void this.#send(shard, batch);
    if (this.#underWay.has(shard)) batch.hold = setTimeout(setImmediate, MAX_HOLD_MS, send);
    else setImmediate(send);
    return batch;
  }

  /** Does nothing for a batch that has gone already. */
  async #send(shard: Shard, batch: Batch): Promise<void> {
    if (this.#batches.get(shard) !== batch) return;
    const { keys, series, values, callers } = batch;
    clearTimeout(batch.hold);
    this.#batches.delete(shard);
    this.#underWay.set(shard, batch);
    keys.push(`${shard.root}sent:${newVersion()}`);
    const args = [this.#database, JSON.stringify(series), ...values];
    const weight = Math.max(callers.length, Math.ceil(batch.bytes / BYTES_PER_OPERATION));
    try {
      const [results, failures] = await this.servers.run<Reply>(shard, BATCH, keys, args, weight);
      for (const [at, reason] of failures)
        callers[at]!.reject(this.#errorOf(shard, String(reason)));
      // This does nothing to those that have been rejected.
      callers.forEach(({ resolve }, at) => resolve(results[at]!));
    } catch (error) {
      for (const { reject } of callers) reject(error);
    }
    batch.onSettled();
    if (this.#underWay.get(shard) === batch) this.#underWay.delete(shard);
    const next = this.#batches.get(shard);
    if (next) setImmediate(() => void this.#send(shard, next));
  }

  #errorOf(shard: Shard, reason: string): TooLarge | StoreUnavailableError {
    if (reason.startsWith(TOO_LARGE)) return new TooLarge(Number(reason.slice(TOO_LARGE.length)));
    return this.servers.reportFailure(shard, reason);
  }
}

function continues([name, , keys, values, parameters]: Series, next: Operation): boolean {
  return (
    name === next.name &&
    keys === next.keys.length &&
    values === next.values.length &&
    parameters.length === next.parameters.length &&
    parameters.every((each, at) => each === next.parameters[at])
  );
}

function lengthOf(values: readonly Argument[]): number {
  return values.reduce((sum, value) => sum + Buffer.byteLength(value), 0);
}
