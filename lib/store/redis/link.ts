import { isUtf8 } from 'node:buffer';
import type { StoreUnavailableError } from '../contract.js';
import { Bulk, type Operation, TooLarge } from './bulk.js';
import type { Argument, Driver } from './client.js';
import { PIECE_BYTES, SMALL_BYTES, TOO_LARGE } from './lua/bulk.js';
import { BATCH, type Script } from './lua/script.js';
import { Servers } from './servers.js';
import { hashOf, type Shard, shardAt, shardsFor } from './shards.js';

/** This keeps one command to a millisecond or two, unless a single operation takes longer. */
const MAX_BATCH_OPERATIONS = 128;
/** The deadline, the database and the list of operations come before the first value. */
const FIRST_VALUE = 4;

interface Batch {
  keys: string[];
  operations: unknown[][];
  values: Argument[];
  bytes: number;
  callers: { resolve: (result: never) => void; reject: (error: unknown) => void }[];
}

/** Works through a list a few commands at a time, so that none waits long behind the others. */
export async function inGroups<Item>(
  items: readonly Item[],
  act: (item: Item) => Promise<unknown>,
) {
  const size = 4 * MAX_BATCH_OPERATIONS;
  for (let at = 0; at < items.length; at += size) {
    await Promise.all(items.slice(at, at + size).map(act));
  }
}

/** Sends the operations of one turn of the event loop as one command for each shard. */
export class Link {
  readonly shards: readonly Shard[];
  readonly servers: Servers;
  readonly #database: string;
  readonly #bulk: Bulk;
  readonly #batches = new Map<Shard, Batch>();
  #sendScheduled = false;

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
  enqueue<Result>(shard: Shard, { name, keys, parameters, values }: Operation): Promise<Result> {
    const outage = this.servers.outageAt(shard);
    if (outage) return Promise.reject(outage);

    const batch = this.#batchFor(shard);
    const firstValue = batch.values.length + FIRST_VALUE;
    batch.operations.push([name, batch.keys.length + 1, firstValue, ...parameters]);
    for (const key of keys) batch.keys.push(shard.root + key);
    for (const value of values) batch.values.push(asArgument(value));
    batch.bytes += lengthOf(values);
    return new Promise((resolve, reject) => {
      const full = batch.callers.push({ resolve, reject }) === MAX_BATCH_OPERATIONS;
      if (full || batch.bytes >= PIECE_BYTES) void this.#sendBatch(shard, batch);
    });
  }

  /** Runs a script by itself. The keys are whole names, which share one hash tag. */
  evaluate<Result>(job: Script, keys: string[], args: Argument[] = []): Promise<Result> {
    return this.servers.run(shardAt(keys[0]!), job, keys, args);
  }

  unavailable(reason: string): StoreUnavailableError {
    return this.servers.unavailable(reason);
  }

  #batchFor(shard: Shard): Batch {
    let batch = this.#batches.get(shard);
    if (batch) return batch;
    // The root names no key. Beside any other it makes a Cluster answer TRYAGAIN while the slot is
    // migrating, where a script could otherwise see only the keys on one side.
    batch = { keys: [shard.root], operations: [], values: [], bytes: 0, callers: [] };
    this.#batches.set(shard, batch);
    if (!this.#sendScheduled) setImmediate(() => this.#sendAll());
    this.#sendScheduled = true;
    return batch;
  }

  #sendAll(): void {
    this.#sendScheduled = false;
    for (const [shard, batch] of this.#batches) void this.#sendBatch(shard, batch);
  }

  async #sendBatch(shard: Shard, { keys, operations, values, callers }: Batch): Promise<void> {
    this.#batches.delete(shard);
    const args = [this.#database, JSON.stringify(operations), ...values];
    try {
      type Reply = [results: never[], failures: [at: number, reason: Buffer][]];
      const [results, failures] = await this.servers.run<Reply>(shard, BATCH, keys, args);
      for (const [at, reason] of failures)
        callers[at]!.reject(this.#errorOf(shard, String(reason)));
      callers.forEach(({ resolve }, at) => resolve(results[at]!));
    } catch (error) {
      for (const { reject } of callers) reject(error);
    }
  }

  #errorOf(shard: Shard, reason: string): TooLarge | StoreUnavailableError {
    if (reason.startsWith(TOO_LARGE)) return new TooLarge(Number(reason.slice(TOO_LARGE.length)));
    return this.servers.failed(shard, reason);
  }
}

/** Both clients join strings into one write to the socket, and give each Buffer two of its own. */
function asArgument(value: Argument): Argument {
  const isShortText = typeof value === 'object' && value.length <= SMALL_BYTES && isUtf8(value);
  return isShortText ? value.toString() : value;
}

function lengthOf(values: readonly Argument[]): number {
  return values.reduce((sum, { length }) => sum + length, 0);
}
