import { setTimeout as sleep } from 'node:timers/promises';
import { StoreUnavailableError } from '../contract.js';
import { warn } from '../warning.js';
import type { Argument, Driver } from './client.js';
import { script, type Script } from './script.js';
import { Shard } from './shard.js';

/** Changing either of these, or `shardOf`, leaves all stored data behind. */
const FORMAT_VERSION = 'v1';
const CLUSTER_SHARDS = 16;

const PROBE = script('return 1');
const PROBE_INTERVAL_MS = 100;
/** A client may hold a command for ever, as for a node that has been replaced. */
const PROBE_PATIENCE_MS = 10_000;
const WARNING_INTERVAL_MS = 60_000;

/** Runs scripts within the time limit, and stops sending them to a shard that does not answer. */
export class Link {
  readonly shards: readonly Shard[];
  readonly #down = new Map<Shard, StoreUnavailableError>();
  #warnedAt = -Infinity;
  #closed = false;

  constructor(
    driver: Driver,
    prefix: string,
    readonly timeoutMs: number,
  ) {
    // A Cluster reads only a key's first pair of braces, so no later text can move the key.
    this.shards = Array.from(
      { length: driver.isCluster ? CLUSTER_SHARDS : 1 },
      (_, index) => new Shard(driver, `${prefix}${FORMAT_VERSION}:{${index}}:`),
    );
  }

  /** By FNV-1a over the name's UTF-16 code units, folded in half to mix its low bits. */
  shardOf(owner: string): Shard {
    if (this.shards.length === 1) return this.shards[0]!;
    let hash = 0x811c9dc5;
    for (let at = 0; at < owner.length; at++) {
      hash = Math.imul(hash ^ owner.charCodeAt(at), 0x01000193);
    }
    return this.shards[((hash ^ (hash >>> 16)) >>> 0) % this.shards.length]!;
  }

  /** The one owner's shard, or all of them. */
  shardsOf(owner: string | undefined): readonly Shard[] {
    return owner === undefined ? this.shards : [this.shardOf(owner)];
  }

  /** `input` reaches the script as JSON, and `values` as they are, from `ARGV[3]` on. */
  run<Result>(shard: Shard, job: Script, input: unknown, values: Argument[] = []): Promise<Result> {
    const outage = this.#down.get(shard);
    if (outage) return Promise.reject(outage);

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
        reject(this.#failed(shard, cause, performance.now() - startedAt));
      };
      // If it was this process that stalled, the reply is there to be read before the immediate.
      const giveUp = () => fail(new Error(`no answer in ${this.timeoutMs} ms (timeoutMs)`));
      const timer = setTimeout(setImmediate, this.timeoutMs, giveUp);
      const args = [JSON.stringify(input), ...values];
      shard.send(job, args, startedAt + this.timeoutMs).then((result) => {
        settle();
        resolve(result as Result);
      }, fail);
    });
  }

  /** Runs a script that does a bounded part of a job, until it reports that none is left. */
  async runToEnd(shards: readonly Shard[], job: Script, input: unknown): Promise<void> {
    const finish = async (shard: Shard) => {
      while (Number(await this.run(shard, job, input)) === 1);
    };
    await Promise.all(shards.map(finish));
  }

  /** The error for the caller. Parts carry on without the store, so this also tells the operator. */
  unavailable(reason: string): StoreUnavailableError {
    const error = new StoreUnavailableError(`Redis is unavailable: ${reason}`);
    if (performance.now() - this.#warnedAt > WARNING_INTERVAL_MS) {
      this.#warnedAt = performance.now();
      warn(error.code, error.message);
    }
    return error;
  }

  close(): void {
    this.#closed = true;
  }

  #failed(shard: Shard, cause: Error, waitedMs: number): StoreUnavailableError {
    // Only its text: ioredis attaches the command's arguments, which are callers' data.
    const error = this.unavailable(cause.message || cause.constructor.name);
    // A prompt refusal costs a request no time, and leaves nothing in the client's queue.
    if (waitedMs < this.timeoutMs / 10 || this.#down.has(shard)) return error;
    // The request's next operation may go to another shard, and must not wait as long again. A
    // healthy shard is back after one round trip.
    for (const suspect of this.shards.filter((each) => !this.#down.has(each))) {
      this.#down.set(suspect, error);
      void this.#probe(suspect);
    }
    return error;
  }

  /** Sends one command at a time, until one is answered within the time limit. */
  async #probe(shard: Shard): Promise<void> {
    while (!this.#closed) {
      const deadline = performance.now() + this.timeoutMs;
      const answer = await Promise.race([
        shard.send(PROBE, ['0'], deadline).catch(() => undefined),
        sleep(this.timeoutMs + PROBE_PATIENCE_MS, undefined, { ref: false }),
      ]);
      if (answer !== undefined && performance.now() < deadline) break;
      await sleep(PROBE_INTERVAL_MS, undefined, { ref: false });
    }
    this.#down.delete(shard);
  }
}
