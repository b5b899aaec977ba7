import { setTimeout as sleep } from 'node:timers/promises';
import { StoreUnavailableError } from '../contract.js';
import { warn } from '../warning.js';
import type { Argument, Driver } from './client.js';
import { Failover } from './failover.js';
import { BATCH, script, type Script } from './lua/script.js';
import { hashOf, type Shard, shardAt, shardsFor } from './shards.js';

/** These keep one command to a millisecond or two, unless a single operation is larger. */
const MAX_BATCH_OPERATIONS = 128;
const MAX_BATCH_BYTES = 256 * 1024;
/** The deadline, the database and the list of operations come before the first value. */
const FIRST_VALUE = 4;

const PROBE = script('return 1');
const PROBE_INTERVAL_MS = 100;
/** A client may hold a command for ever, as for a node that has been replaced. */
const PROBE_PATIENCE_MS = 2000;
const WARNING_INTERVAL_MS = 60_000;

interface Batch {
  keys: string[];
  operations: unknown[][];
  values: Argument[];
  bytes: number;
  callers: { resolve: (result: never) => void; reject: (error: unknown) => void }[];
}

interface Server {
  /** Its clock less `performance.now()`. Each reply corrects the first guess. */
  clockOffset: number;
  outage: StoreUnavailableError | undefined;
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

/**
 * Sends the operations of one turn of the event loop as one command for each shard, within the
 * time limit, and stops sending to a server that does not answer.
 */
export class Link {
  readonly shards: readonly Shard[];
  readonly #failover: Failover;
  readonly #batches = new Map<Shard, Batch>();
  readonly #servers = new Map<string | undefined, Server>();
  #sendScheduled = false;
  #warnedAt = -Infinity;
  #closed = false;

  constructor(
    driver: Driver,
    prefix: string,
    readonly timeoutMs: number,
  ) {
    this.#failover = new Failover(driver);
    this.shards = shardsFor(prefix, driver.isCluster);
  }

  get closed(): boolean {
    return this.#closed;
  }

  get #driver(): Driver {
    return this.#failover.driver;
  }

  shardOf(owner: string): Shard {
    const { shards } = this;
    return shards[shards.length === 1 ? 0 : hashOf(owner) % shards.length]!;
  }

  /** Runs a function of `lua/` on the shard's keys of these names. No parameter may be undefined. */
  run<Result>(
    shard: Shard,
    operation: string,
    names: readonly string[],
    parameters: readonly unknown[] = [],
    values: readonly Argument[] = [],
  ): Promise<Result> {
    const { outage } = this.#serverOf(shard);
    if (outage) return Promise.reject(outage);

    const batch = this.#batchFor(shard);
    const { keys, operations, callers } = batch;
    operations.push([operation, keys.length + 1, batch.values.length + FIRST_VALUE, ...parameters]);
    for (const name of names) keys.push(shard.root + name);
    for (const value of values) {
      batch.values.push(value);
      batch.bytes += value.length;
    }
    return new Promise((resolve, reject) => {
      callers.push({ resolve, reject });
      if (callers.length === MAX_BATCH_OPERATIONS || batch.bytes > MAX_BATCH_BYTES) {
        void this.#sendBatch(shard, batch);
      }
    });
  }

  /** Runs a script within the time limit. The keys are whole names, which share one hash tag. */
  evaluate<Result>(job: Script, keys: string[], args: Argument[] = []): Promise<Result> {
    return this.#inTime(shardAt(keys[0]!), job, keys, args);
  }

  /** The error for the caller. Parts carry on without the store, so this also tells the operator. */
  unavailable(reason: string): StoreUnavailableError {
    const error = new StoreUnavailableError(`Redis is unavailable: ${reason}`);
    if (!this.#closed && performance.now() - this.#warnedAt > WARNING_INTERVAL_MS) {
      this.#warnedAt = performance.now();
      warn(error.code, error.message);
    }
    return error;
  }

  close(): void {
    this.#closed = true;
    this.#failover.close();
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
    const args = [String(this.#driver.database), JSON.stringify(operations), ...values];
    try {
      type Reply = [results: never[], failures: [at: number, reason: Buffer][]];
      const [results, failures] = await this.#inTime<Reply>(shard, BATCH, keys, args);
      for (const [at, reason] of failures) callers[at]!.reject(this.unavailable(String(reason)));
      callers.forEach(({ resolve }, at) => resolve(results[at]!));
    } catch (error) {
      for (const { reject } of callers) reject(error);
    }
  }

  #inTime<Result>(shard: Shard, job: Script, keys: string[], args: Argument[]): Promise<Result> {
    const server = this.#serverOf(shard);
    if (server.outage) return Promise.reject(server.outage);

    return new Promise((resolve, reject) => {
      const startedAt = performance.now();
      let waiting = true;
      const settle = () => {
        waiting = false;
        clearTimeout(timer);
      };
      const fail = (cause: Error) => {
        if (!waiting) return;
        settle();
        reject(this.#failed(server, cause, performance.now() - startedAt));
      };
      // If it was this process that stalled, the reply is there to be read before the immediate.
      const giveUp = () => fail(new Error(`no answer in ${this.timeoutMs} ms (timeoutMs)`));
      const timer = setTimeout(setImmediate, this.timeoutMs, giveUp);
      this.#send(server, job, keys, args, startedAt + this.timeoutMs).then((result) => {
        settle();
        resolve(result as Result);
      }, fail);
    });
  }

  /** Redis runs the script only if it arrives by `deadline`, an instant of `performance.now()`. */
  async #send(server: Server, job: Script, keys: string[], args: Argument[], deadline: number) {
    let sentAt = performance.now();
    while (sentAt < deadline) {
      const stamped = [String(Math.floor(deadline + server.clockOffset)), ...args];
      const reply = (await this.#driver.evalSha(job.sha, keys, stamped).catch((error: Error) => {
        if (!error.message.startsWith('NOSCRIPT') || performance.now() > deadline) throw error;
        return this.#driver.eval(job.source, keys, stamped);
      })) as [clock: number, result?: unknown];
      const receivedAt = performance.now();
      // Redis read its clock between those two instants, and rounded it down.
      const clock = Number(reply[0]);
      const atLeast = Math.max(server.clockOffset, clock - receivedAt);
      server.clockOffset = Math.min(atLeast, clock + 1 - sentAt);
      if (reply.length > 1) return reply[1];
      // Turned away as late. If there is time left, it was the offset that was wrong.
      sentAt = receivedAt;
    }
    throw new Error('the command reached it too late');
  }

  #serverOf({ slot }: Shard): Server {
    const address = this.#driver.addressOf(slot);
    let server = this.#servers.get(address);
    if (server) return server;
    server = { clockOffset: Date.now() - performance.now(), outage: undefined };
    this.#servers.set(address, server);
    return server;
  }

  #failed(server: Server, cause: Error, waitedMs: number): StoreUnavailableError {
    // Only its text: ioredis attaches the command's arguments, which are callers' data.
    const error = this.unavailable(cause.message || cause.constructor.name);
    // A prompt refusal costs a request no time, and leaves nothing in the client's queue.
    if (waitedMs < this.timeoutMs / 10 || server.outage) return error;
    // The request's next operation may go to another server, and must not wait as long again. A
    // healthy one is back after one round trip.
    for (const shard of this.shards) {
      const suspect = this.#serverOf(shard);
      if (suspect.outage) continue;
      suspect.outage = error;
      void this.#probe(suspect, shard);
    }
    return error;
  }

  /** Sends one command at a time, until one is answered within the time limit. */
  async #probe(server: Server, shard: Shard): Promise<void> {
    const startedAt = performance.now();
    while (!this.#closed) {
      const deadline = performance.now() + this.timeoutMs;
      const answer = await Promise.race([
        this.#send(server, PROBE, [shard.root], [], deadline).catch(() => undefined),
        sleep(this.timeoutMs + PROBE_PATIENCE_MS, undefined, { ref: false }),
      ]);
      if (answer !== undefined && performance.now() < deadline) break;
      if (performance.now() - startedAt > PROBE_PATIENCE_MS) await this.#failover.lookAgain();
      await sleep(PROBE_INTERVAL_MS, undefined, { ref: false });
    }
    server.outage = undefined;
  }
}
