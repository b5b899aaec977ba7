import { type LogTerms, type LogWriter, PAGE_BYTES } from '../contract.js';
import type { LogCopy } from '../memory/logs.js';
import type { LogName, LogSender } from './log-sender.js';
import { LEASE_MS, MAX_OUTAGE_MS } from './lua/logs.js';
import { isShortText } from './news.js';
import { SerialJob } from './serial-job.js';

/** How often followers on other instances are sent what is new. */
export const TICK_MS = 70;
/** How often a log is stored, which renews its lease. A waiting page or a reader makes it sooner. */
const STORE_MS = LEASE_MS * 0.4;
const RETRY_MS = 250;

/**
 * A log with one writer, in that writer's process. Appends go to a copy in memory, which serves
 * readers here at once. Redis is brought up to date from that copy, one page at a time.
 * Storing costs several times what a message does, so in between, followers get messages alone.
 */
export class OwnLog implements LogWriter {
  /** `ending` takes no more appends. Once `retired`, it is stored, removed or given up. */
  #phase: 'open' | 'ending' | 'retired' = 'open';
  /** The cursor up to which Redis has the log. */
  #sent = 0;
  /** About how much has yet to be stored. What a read has left behind counts one for each event. */
  #waiting = 0;
  /** The cursor up to which it has been stored, or sent to followers. */
  #announced = 0;
  #hasUnannounced = false;
  #failed = false;
  #followed = false;
  #triedAt = 0;
  #answeredAt = performance.now();
  #readers = 0;
  readonly #sending = new SerialJob(
    () => this.#catchUp(),
    () => (this.#failed = true),
  );
  #brokenWhenRetired = false;

  constructor(
    private readonly name: LogName,
    private readonly terms: LogTerms,
    private readonly copy: LogCopy,
    private readonly sender: LogSender,
    private readonly onRetired: () => void,
  ) {
    void this.flush();
  }

  get retired(): boolean {
    return this.#phase === 'retired';
  }

  get broken(): boolean {
    return this.retired ? this.#brokenWhenRetired : this.copy.broken;
  }

  append(chunk: string | Uint8Array): void {
    if (this.#phase !== 'open') return;
    this.copy.append(chunk);
    this.#waiting += chunk.length + 1;
    this.#hasUnannounced = true;
  }

  flush(): Promise<void> {
    return this.#sending.run();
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
      if (--this.#readers === 0 && this.retired) this.copy.drop();
    };
  }

  tick(instant: number): void {
    if (!this.#sending.idle) return;
    const over = this.#phase === 'ending' || this.copy.broken;
    if (over && instant - this.#answeredAt > MAX_OUTAGE_MS) return this.#retire();
    const period = over || this.#failed ? RETRY_MS : STORE_MS;
    const due = instant - this.#triedAt >= period;
    if (due || (this.#waiting > PAGE_BYTES && !this.#failed)) void this.flush();
    else if (this.#followed && this.#hasUnannounced && !this.#failed) this.#announce();
  }

  #announce(): void {
    const page = this.copy.read(this.#announced);
    this.#hasUnannounced = false;
    if (page.state === 'open' && page.chunks.length === 0) return;
    const isWhole =
      page.state === 'open' && page.first <= this.#announced && page.next === page.last;
    if (!isWhole || !isShortText(page.chunks)) return void this.flush();
    this.sender.announce(this.name, page, this.#announced);
    this.#announced = page.next;
  }

  /** Sends all that the copy holds now. With nothing to send, it renews the lease. */
  async #catchUp(): Promise<void> {
    const { copy } = this;
    const goal = copy.read(Infinity).last;
    while (!this.retired) {
      const { epoch, first, last, chunks, next } = copy.read(this.#sent);
      const from = Math.max(this.#sent, first);
      const ends = this.#phase === 'ending' && next === last;
      const state = copy.broken ? 'broken' : ends ? 'ended' : 'open';
      this.#waiting = last - next;
      this.#triedAt = performance.now();
      const piece = { epoch, chunks, state, position: from, skipped: from - this.#sent } as const;
      const receipt = await this.sender.send(this.name, this.terms, piece);
      this.#answeredAt = performance.now();
      this.#failed = false;

      if (!receipt) copy.drop();
      if (receipt?.state !== 'open') return this.#retire(receipt?.state === 'broken');
      // After a failover Redis may hold less than it did, and is sent the rest again.
      this.#sent = this.#announced = receipt.last;
      this.#followed = receipt.followed;
      copy.keepFrom(this.#sent);
      if (this.#sent >= goal && state === 'open') return;
    }
  }

  #retire(brokenInRedis = false): void {
    this.#brokenWhenRetired = brokenInRedis || this.copy.broken;
    this.#phase = 'retired';
    void this.copy.end();
    this.onRetired();
    if (this.#readers === 0) this.copy.drop();
  }
}
