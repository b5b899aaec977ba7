import { setTimeout as sleep } from 'node:timers/promises';
import { StoreUnavailableError } from '../contract.js';
import { warn } from '../warning.js';
import type { Argument, Driver } from './client.js';
import { Failover } from './failover.js';
import { script, type Script } from './lua/script.js';
import type { Shard } from './shards.js';

/** The key never exists. A master that has been demoted refuses this, and a full one does not. */
const PROBE = script(`call('DEL', KEYS[1])`);
const PROBE_INTERVAL_MS = 100;
/** A client may hold a command for ever, as for a node that has been replaced. */
const PROBE_PATIENCE_MS = 2000;
const WARNING_INTERVAL_MS = 60_000;
/** How many times its usual length a time limit can become while this process is stalling. */
export const MAX_STRETCH = 5;

/** Instants of `performance.now()`. `at` can move, as far as `latest`. */
interface Deadline {
  at: number;
  readonly latest: number;
}

interface Server {
  /** Its clock less `performance.now()`. Each reply corrects the first guess. */
  clockOffset: number;
  /** While this is set, nothing but a probe is sent. */
  outage: StoreUnavailableError | undefined;
  probing: boolean;
}

/** Runs scripts within the time limit, and stops sending to a server that does not answer. */
export class Servers {
  closed = false;
  readonly outageListeners: ((state: 'lost' | 'regained') => void)[] = [];
  readonly #failover: Failover;
  readonly #byAddress = new Map<string | undefined, Server>();
  /** Those that have failed a probe too, so that one late command is not reported as an outage. */
  readonly #lost = new Set<Server>();
  /** By trouble, so that a full store does not hide an outage. */
  readonly #warnedAt = new Map<string, number>();

  constructor(
    driver: Driver,
    private readonly shards: readonly Shard[],
    private readonly timeoutMs: number,
  ) {
    this.#failover = new Failover(driver);
  }

  outageAt(shard: Shard): StoreUnavailableError | undefined {
    return this.#serverOf(shard).outage;
  }

  async oneShardPerServer(): Promise<Shard[]> {
    // A client may not know its Cluster's nodes before its first command.
    await this.run(this.shards[0]!, PROBE, [this.shards[0]!.root], []);
    return [...new Map(this.shards.map((shard) => [this.#serverOf(shard), shard])).values()];
  }

  run<Result>(shard: Shard, job: Script, keys: string[], args: Argument[]): Promise<Result> {
    const server = this.#serverOf(shard);
    if (server.outage) return Promise.reject(server.outage);

    return new Promise((resolve, reject) => {
      const startedAt = performance.now();
      const deadline = this.#newDeadline();
      let waiting = true;
      const settle = () => {
        waiting = false;
        clearTimeout(timer);
      };
      const fail = (cause: Error) => {
        if (!waiting) return;
        settle();
        // Only its text: ioredis attaches the command's arguments, which are callers' data.
        const reason = cause.message || cause.constructor.name;
        reject(this.reportFailure(shard, reason, performance.now() - startedAt));
      };
      // If it was this process that stalled, the reply is there to be read before the immediate.
      const giveUp = () => {
        const leftMs = deadline.at - performance.now();
        if (leftMs > 0 && waiting) timer = setTimeout(setImmediate, leftMs, giveUp);
        else fail(new Error(`no answer in ${this.timeoutMs} ms (timeoutMs)`));
      };
      let timer = setTimeout(setImmediate, this.timeoutMs, giveUp);
      this.#send(server, job, keys, args, deadline).then((result) => {
        settle();
        resolve(result as Result);
      }, fail);
    });
  }

  /** Looks into a failure that may be the server's own, and gives the error for the caller. */
  reportFailure(shard: Shard, reason: string, waitedMs = 0): StoreUnavailableError {
    const error = this.warnOf('Redis is unavailable', reason);
    const server = this.#serverOf(shard);
    // A prompt refusal costs a request no time, and leaves nothing in the client's queue.
    if (waitedMs < this.timeoutMs / 10 || server.outage) {
      void this.#probe(server, shard);
      return error;
    }
    // The request's next operation may go to another server, and must not wait as long again. A
    // healthy one is back after one round trip.
    for (const each of this.shards) {
      const suspect = this.#serverOf(each);
      suspect.outage ??= error;
      void this.#probe(suspect, each);
    }
    return error;
  }

  /** The error for the caller. Parts carry on without the store, so this also tells the operator. */
  warnOf(trouble: string, reason: string): StoreUnavailableError {
    const error = new StoreUnavailableError(`${trouble}: ${reason}`);
    const warnedAt = this.#warnedAt.get(trouble) ?? -Infinity;
    if (!this.closed && performance.now() - warnedAt > WARNING_INTERVAL_MS) {
      this.#warnedAt.set(trouble, performance.now());
      warn(error.code, error.message);
    }
    return error;
  }

  close(): void {
    this.closed = true;
    this.#failover.close();
  }

  #newDeadline(): Deadline {
    const now = performance.now();
    return { at: now + this.timeoutMs, latest: now + MAX_STRETCH * this.timeoutMs };
  }

  /** Redis runs the script only if it arrives by the deadline. */
  async #send(server: Server, job: Script, keys: string[], args: Argument[], deadline: Deadline) {
    let sentAt = performance.now();
    while (sentAt < deadline.at) {
      const { driver } = this.#failover;
      const stamped = [String(Math.floor(deadline.at + server.clockOffset)), ...args];
      // node-redis writes in the next turn of the event loop, and the wait for that is not Redis's.
      const queuedAt = sentAt;
      setImmediate(() => {
        deadline.at = Math.min(deadline.at + performance.now() - queuedAt, deadline.latest);
      });
      const reply = (await driver.evalSha(job.sha, keys, stamped).catch((error: Error) => {
        if (!error.message.startsWith('NOSCRIPT') || performance.now() > deadline.at) throw error;
        return driver.eval(job.source, keys, stamped);
      })) as [clock: number, result?: unknown];
      const receivedAt = performance.now();
      // Redis read its clock between those two instants, and rounded it down.
      const clock = Number(reply[0]);
      const atLeast = Math.max(server.clockOffset, clock - receivedAt);
      server.clockOffset = Math.min(atLeast, clock + 1 - sentAt);
      if (reply.length > 1) return reply[1];
      // Turned away as late. If there is time left, the offset was wrong or this process stalled.
      sentAt = receivedAt;
    }
    throw new Error('the command reached it too late');
  }

  #serverOf({ slot }: Shard): Server {
    const address = this.#failover.driver.addressOf(slot);
    let server = this.#byAddress.get(address);
    if (server) return server;
    server = { clockOffset: Date.now() - performance.now(), outage: undefined, probing: false };
    this.#byAddress.set(address, server);
    return server;
  }

  /** Sends one command at a time, until one is answered within the time limit. */
  async #probe(server: Server, shard: Shard): Promise<void> {
    if (server.probing) return;
    server.probing = true;
    const startedAt = performance.now();
    while (!this.closed) {
      const deadline = this.#newDeadline();
      const failure = await Promise.race([
        this.#send(server, PROBE, [shard.root], [], deadline).then(() => '', String),
        sleep(this.timeoutMs + PROBE_PATIENCE_MS, 'no answer', { ref: false }),
      ]);
      if (!failure && performance.now() < deadline.at) break;
      this.#setLost(server, true);
      const demoted = failure.includes('READONLY');
      if (demoted || performance.now() - startedAt > PROBE_PATIENCE_MS) {
        await this.#failover.lookAgain(demoted);
      }
      await sleep(PROBE_INTERVAL_MS, undefined, { ref: false });
    }
    server.outage = undefined;
    server.probing = false;
    this.#setLost(server, false);
  }

  #setLost(server: Server, lost: boolean): void {
    const anyWasLost = this.#lost.size > 0;
    if (lost) this.#lost.add(server);
    else this.#lost.delete(server);
    const anyIsLost = this.#lost.size > 0;
    if (this.closed || anyWasLost === anyIsLost) return;
    for (const listener of this.outageListeners) listener(lost ? 'lost' : 'regained');
  }
}
