import type { LogTerms, LogWriter } from '../contract.js';
import type { LogCopy } from '../memory/logs.js';
import type { LogName, LogSender } from './log-sender.js';
import { LEASE_MS, MAX_OUTAGE_MS } from './lua/logs.js';

/** How often a log is written while another instance follows it. */
export const TICK_MS = 40;
/** How often it is written while none does, and how soon a failed write is tried again. */
const UNFOLLOWED_MS = 250;
const RENEWAL_MS = LEASE_MS * 0.4;

/**
 * A log with one writer, in that writer's process. Appends go to a copy in memory, which serves
 * readers here at once. Redis is brought up to date from that copy, one page at a time.
 */
export class OwnLog implements LogWriter {
  /** `ending` takes no more appends. In `stored`, Redis needs nothing more from this process. */
  #phase: 'open' | 'ending' | 'stored' = 'open';
  /** The cursor up to which Redis has the log. */
  #sent = 0;
  #behind = true;
  #followed = false;
  #triedAt = 0;
  #answeredAt = performance.now();
  #readers = 0;
  #sends = 0;
  #running: Promise<unknown> = Promise.resolve();
  #next: Promise<void> | undefined;
  #brokenWhenStored = false;

  constructor(
    private readonly name: LogName,
    private readonly terms: LogTerms,
    private readonly copy: LogCopy,
    private readonly sender: LogSender,
    private readonly onStored: () => void,
  ) {
    void this.flush();
  }

  get stored(): boolean {
    return this.#phase === 'stored';
  }

  get broken(): boolean {
    return this.stored ? this.#brokenWhenStored : this.copy.broken;
  }

  append(chunk: string | Uint8Array): void {
    if (this.#phase !== 'open') return;
    this.copy.append(chunk);
    this.#behind = true;
  }

  flush(): Promise<void> {
    if (this.#next) return this.#next;
    this.#sends += 1;
    const next = this.#running.then(() => {
      this.#next = undefined;
      return this.#catchUp();
    });
    this.#running = next
      .catch(() => ([this.#behind, this.#followed] = [true, false]))
      .then(() => (this.#sends -= 1));
    return (this.#next = next);
  }

  async end(): Promise<void> {
    if (this.#phase === 'open') this.#phase = 'ending';
    await this.flush().finally(() => this.copy.end());
  }

  async abort(): Promise<void> {
    if (this.#phase === 'open') void this.copy.abort();
    await this.flush();
  }

  /** Keeps the copy for a reader, until the returned function is called. */
  hold(): () => void {
    this.#readers += 1;
    return () => {
      if (--this.#readers === 0 && this.stored) this.copy.drop();
    };
  }

  tick(instant: number): void {
    if (this.#sends > 0) return;
    if (this.#phase === 'ending' || this.copy.broken) {
      if (instant - this.#answeredAt > MAX_OUTAGE_MS) return this.#retire();
      this.#behind = true;
    }
    const period = this.#behind ? (this.#followed ? TICK_MS : UNFOLLOWED_MS) : RENEWAL_MS;
    // By whole periods of the clock, so that logs fall due together.
    const due = Math.floor(instant / period) > Math.floor(this.#triedAt / period);
    if (due || (this.#behind && this.#followed)) void this.flush();
  }

  /** Sends all that the copy holds now. With nothing to send, it renews the lease. */
  async #catchUp(): Promise<void> {
    const { copy } = this;
    const goal = copy.read(Infinity).last;
    while (!this.stored) {
      const { epoch, first, last, chunks, next } = copy.read(this.#sent);
      const from = Math.max(this.#sent, first);
      const ends = this.#phase === 'ending' && next === last;
      const state = copy.broken ? 'broken' : ends ? 'ended' : 'open';
      this.#behind = next < last;
      this.#triedAt = performance.now();
      const piece = { epoch, chunks, state, from, skipped: from - this.#sent } as const;
      const receipt = await this.sender.send(this.name, this.terms, piece);
      this.#answeredAt = performance.now();

      if (!receipt) copy.drop();
      if (receipt?.state !== 'open') return this.#retire();
      // After a failover Redis may hold less than it did, and is sent the rest again.
      this.#sent = receipt.last;
      this.#followed = receipt.followed;
      copy.keepFrom(this.#sent);
      if (this.#sent >= goal && state === 'open') return;
    }
  }

  #retire(): void {
    this.#brokenWhenStored = this.copy.broken;
    this.#phase = 'stored';
    void this.copy.end();
    this.onStored();
    if (this.#readers === 0) this.copy.drop();
  }
}
