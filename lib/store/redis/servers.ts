import { performance } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { StoreUnavailableError } from '../contract.js';
import { warn } from '../warning.js';
import type { Argument, Driver } from './client.js';
import { Failover } from './failover.js';
import { RESEND_MS, script, type Script } from './lua/script.js';
import type { Shard } from './shards.js';
import { Turnstile } from './turnstile.js';

/** The key never exists. A master that has been demoted refuses this, and a full one does not. */
const PROBE = script(`call('DEL', KEYS[1])`);
const PROBE_INTERVAL_MS = 100;
/** A client may hold its commands for ever, as for a node that has been replaced. */
const PROBE_PATIENCE_MS = 2000;
const WARNING_INTERVAL_MS = 60_000;
/** How many times its usual length a time limit becomes while this process is busy. */
const BUSY_STRETCH = 5;
/** How many time limits an operation may wait for its turn. */
const MAX_TURN_WAIT = 4;
/**
 * node-redis writes about 64 kB in each turn of the event loop. On a busy instance, a longer queue
 * there would pass its deadlines.
 */
const MAX_OPERATIONS_UNDER_WAY = 512;

type Reply = [clock: number, result?: unknown];

interface Server {
  /** Its clock less `performance.now()`. Each reply corrects the first guess. */
  clockOffset: number;
  /** While this is set, nothing but a probe is sent. */
  outage: StoreUnavailableError | undefined;
  probing: boolean;
  /** Each has its own, so that a Cluster's slow node holds up no other's callers. */
  readonly turnstile: Turnstile;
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

  /**
   * Scripts are first sent in order, but one that is sent again may run after later ones.
   * `operations` is how many this one counts as.
   */
  run<Result>(shard: Shard, job: Script, keys: string[], args: Argument[], operations = 1) {
    const server = this.#serverOf(shard);
    if (server.outage) return Promise.reject(server.outage);
    const latestStart = waitingClock() + MAX_TURN_WAIT * this.timeoutMs;
    return server.turnstile.pass('', operations, async () => {
      if (server.outage) throw server.outage;
      if (waitingClock() > latestStart) throw this.full('too many operations are waiting');
      const startedAt = performance.now();
      try {
        return (await this.#send(server, job, keys, args)) as Result;
      } catch (cause) {
        // Only its text: ioredis attaches the command's arguments, which are callers' data.
        const reason = (cause as Error).message || (cause as Error).constructor.name;
        throw this.reportFailure(shard, reason, performance.now() - startedAt);
      }
    });
  }

  /** Looks into a failure that may be the server's own, and gives the error for the caller. */
  reportFailure(shard: Shard, reason: string, waitedMs = 0): StoreUnavailableError {
    const error = this.#warnOf('Redis is unavailable', reason);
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

  /** The error for what one of the store's own limits turns away, while Redis itself is well. */
  full(reason: string): StoreUnavailableError {
    return this.#warnOf('The Redis store is full', reason);
  }

  close(): void {
    this.closed = true;
    this.#failover.close();
  }

  /** The error for the caller. Parts carry on without the store, so this also tells the operator. */
  #warnOf(trouble: string, reason: string): StoreUnavailableError {
    const error = new StoreUnavailableError(`${trouble}: ${reason}`);
    const warnedAt = this.#warnedAt.get(trouble) ?? -Infinity;
    if (!this.closed && performance.now() - warnedAt > WARNING_INTERVAL_MS) {
      this.#warnedAt.set(trouble, performance.now());
      warn(error.code, error.message);
    }
    return error;
  }

  /** Redis runs the script only if it arrives by its deadline. One that it has not run is sent again. */
  async #send(server: Server, job: Script, keys: string[], args: Argument[]): Promise<unknown> {
    const startedAt = performance.now();
    let withSource = false;
    for (let sentAt = startedAt; sentAt - startedAt < RESEND_MS; sentAt = performance.now()) {
      const { driver } = this.#failover;
      // Whatever held up the earlier attempts may hold up this one as long.
      const lostMs = sentAt - startedAt;
      const deadline = Math.min(sentAt + lostMs, startedAt + RESEND_MS) + this.timeoutMs;
      const stamped = [String(Math.floor(deadline + server.clockOffset)), ...args];
      let reply: Reply;
      try {
        const answer = withSource
          ? driver.eval(job.source, keys, stamped)
          : driver.evalSha(job.sha, keys, stamped);
        reply = (await this.#inTime(answer, deadline)) as Reply;
      } catch (error) {
        if (withSource || !(error as Error).message.startsWith('NOSCRIPT')) throw error;
        withSource = true;
        continue;
      }
      // Redis read its clock between the sending and now, and rounded it down.
      const clock = Number(reply[0]);
      const atLeast = Math.max(server.clockOffset, clock - performance.now());
      server.clockOffset = Math.min(atLeast, clock + 1 - sentAt);
      // With no result it was turned away as late: the offset was wrong, or this process stalled.
      if (reply.length > 1) return reply[1];
    }
    throw new Error('the command reached it too late');
  }

  /**
   * Gives up on an answer once the deadline has passed. A process that has hardly been idle may not
   * even have written the command, so it allows a few more periods.
   */
  #inTime(answer: Promise<unknown>, deadline: number): Promise<unknown> {
    const { timeoutMs } = this;
    const idleEnough = performance.nodeTiming.idleTime + timeoutMs / 10;
    return new Promise((resolve, reject) => {
      let periodsLeft = BUSY_STRETCH;
      // An answer that has come during a stall is read before the immediate.
      const checkIn = (ms: number) => setTimeout(setImmediate, ms, check);
      const check = () => {
        if (periodsLeft === 0) return;
        const leftMs = deadline - performance.now();
        const wasBusy = performance.nodeTiming.idleTime < idleEnough;
        if (leftMs > 0) timer = checkIn(leftMs);
        else if (wasBusy && --periodsLeft > 0) timer = checkIn(timeoutMs);
        else reject(new Error(`no answer in ${timeoutMs} ms (timeoutMs)`));
      };
      let timer = checkIn(timeoutMs);
      void answer.then(resolve, reject).then(() => {
        periodsLeft = 0;
        clearTimeout(timer);
      });
    });
  }

  #serverOf({ slot }: Shard): Server {
    const address = this.#failover.driver.addressOf(slot);
    let server = this.#byAddress.get(address);
    if (server) return server;
    const clockOffset = Date.now() - performance.now();
    const turnstile = new Turnstile(MAX_OPERATIONS_UNDER_WAY);
    server = { clockOffset, outage: undefined, probing: false, turnstile };
    this.#byAddress.set(address, server);
    return server;
  }

  /** Sends one command at a time, until one is answered within the time limit. */
  async #probe(server: Server, shard: Shard): Promise<void> {
    if (server.probing) return;
    server.probing = true;
    const startedAt = performance.now();
    while (!this.closed) {
      const failure = await this.#send(server, PROBE, [shard.root], []).then(() => '', String);
      if (!failure) break;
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

/**
 * Milliseconds, in which time that this process spends at work counts only in part. A backlog that
 * it is busy working off is no sign that Redis cannot keep up.
 */
function waitingClock(): number {
  const { idleTime } = performance.nodeTiming;
  return idleTime + (performance.now() - idleTime) / BUSY_STRETCH;
}
