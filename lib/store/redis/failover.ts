import { setTimeout as sleep } from 'node:timers/promises';
import type { Driver, Duplicate } from './client.js';

const CONNECT_TIMEOUT_MS = 2000;
/** Keeps a long outage from becoming a stream of new connections. */
const MIN_INTERVAL_MS = 2000;

/**
 * Chooses the connection for commands. That is the user's client, unless it would stay with a master
 * that has been replaced: at their defaults, the clients leave one only when it closes the socket.
 */
export class Failover {
  #own: Duplicate | undefined;
  #candidate: Duplicate | undefined;
  #former: Duplicate | undefined;
  #lookedAt = -Infinity;
  #closed = false;

  constructor(private readonly given: Driver) {}

  get driver(): Driver {
    if (this.given.missesFailover && !this.#closed) this.#own ??= this.given.duplicate();
    return this.#own?.driver ?? this.given;
  }

  /**
   * Moves to a new connection, if one can be made. It never rejects. A server that has been `demoted`
   * may have a successor under the same name, as managed services arrange.
   */
  async lookAgain(demoted: boolean): Promise<void> {
    const tooSoon = this.#candidate || performance.now() - this.#lookedAt < MIN_INTERVAL_MS;
    if (!(this.given.failsOver || demoted) || this.#closed || tooSoon) return;
    const candidate = (this.#candidate = this.given.duplicate());
    const connected = await Promise.race([
      candidate.connected.then(() => true).catch(() => false),
      sleep(CONNECT_TIMEOUT_MS, false, { ref: false }),
    ]);
    this.#candidate = undefined;
    this.#lookedAt = performance.now();
    if (!connected || this.#closed) return candidate.close();
    // Commands that are under way to healthy nodes are given time to finish.
    const former = this.#own;
    setTimeout(() => former?.close(), CONNECT_TIMEOUT_MS).unref();
    this.#former = former;
    this.#own = candidate;
  }

  close(): void {
    this.#closed = true;
    for (const each of [this.#own, this.#candidate, this.#former]) each?.close();
    this.#own = undefined;
  }
}
