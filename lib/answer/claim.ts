import type { Core } from '../registry/core.js';
import { type LogWriter, PAGE_BYTES, type Subscription } from '../store/contract.js';
import { type Lease, nameOf, type Stored } from './lease.js';

/**
 * ```
 * running ──keep, append──▶ accepted ──end, stop, lose──▶ ended
 *    └────────────────end, stop, lose─────────────────────▶
 * ```
 * `release` leads from each of these to `released`.
 */
type Progress =
  | { state: 'running' }
  | { state: 'accepted' }
  | { state: 'ended'; record: Stored }
  | { state: 'released' };

/** What does the work, and has to hear of its fate. */
export interface Worker {
  /** The claim was released before its end, as it is when nobody reads it for `ttlMs`. */
  onReleased(): void;
  /** The registry has begun to close. */
  onDrain(): void;
  /** The registry can wait no longer. */
  onHalt(): void;
}

/** Work that runs in this process: its progress, its answer, and the upkeep of its record. */
export class Claim {
  worker: Worker | undefined;
  /** The latest save failed, and is worth repeating. */
  unsaved = false;
  /** The record needs no more upkeep. */
  settled = false;
  #progress: Progress = { state: 'running' };
  #head: string | undefined;
  #upload: string | undefined = '';
  #log: LogWriter | undefined;
  #readers = 1;
  #expiresAt = Infinity;
  #unread: { ms: number; giveUp: () => void; timer?: NodeJS.Timeout } | undefined;
  #remoteReaders: Subscription | undefined;
  #saving: Promise<void> | undefined;
  /** The store's record is behind this claim. Otherwise a save only renews the lease. */
  #changed = false;

  constructor(
    private readonly core: Core,
    readonly lease: Lease,
    private readonly onChange: (claim: Claim) => void,
  ) {}

  /** What the store holds, or is about to. Undefined once the claim is released. */
  get record(): Stored | undefined {
    const { token, request } = this.lease;
    const progress = this.#progress;
    if (progress.state === 'released') return undefined;
    if (progress.state === 'ended') return progress.record;
    if (progress.state === 'running') return { state: 'running', token, request };
    return { state: 'accepted', token, request, ...this.#begun };
  }

  /** Whether a duplicate could still get the whole answer. */
  get replayable(): boolean {
    return this.#progress.state !== 'released' && !this.#log?.broken;
  }

  /** Where a reader finds an answer that has begun. */
  get #begun() {
    const [head, upload] = [this.#head, this.#upload];
    return {
      ...(this.#log && { log: nameOf(this.lease.token) }),
      ...(head !== undefined && upload !== undefined && { head, upload }),
      ...(this.#unread && { unreadMs: this.#unread.ms }),
    };
  }

  get #saved(): Promise<void> {
    return this.#saving ?? Promise.resolve();
  }

  get #active(): boolean {
    return this.#progress.state === 'running' || this.#progress.state === 'accepted';
  }

  /** Undefined while the request body is still arriving, which keeps duplicates waiting. */
  setUpload(digest: string | undefined): void {
    this.#upload = digest;
    if (this.#progress.state === 'accepted') void this.#change();
  }

  setHead(head: string): void {
    this.#head = head;
    if (this.#progress.state === 'accepted') void this.#change();
  }

  /** The work took effect, and must never run again, even if this process dies. */
  keep(): void {
    if (this.#progress.state !== 'running') return;
    this.#progress = { state: 'accepted' };
    this.#log = this.lease.openLog();
    void this.#change();
  }

  append(chunk: string | Uint8Array): void {
    this.keep();
    if (this.#active) this.#log!.append(chunk);
  }

  /** Stores the answer, with its last chunk. Never rejects: a failed save is repeated later. */
  end(chunk: string | Uint8Array = ''): Promise<void> {
    if (!this.#active) return this.#saved;
    const { token, request } = this.lease;
    const head = this.#head ?? '';
    const upload = this.#upload;
    const size = Buffer.byteLength(chunk);
    if (upload === undefined || size > this.lease.rules.maxResponseBytes) return this.lose();
    // A record's session is fixed when it is created, so only a log can belong to another.
    const sameSession = this.lease.logSession === this.lease.work.session;
    if (!this.#log && size <= PAGE_BYTES && sameSession) {
      const body = Buffer.from(chunk);
      return this.#finish({ state: 'done', token, request, head, upload, body });
    }
    const log = (this.#log ??= this.lease.openLog());
    log.append(chunk);
    if (log.broken) return this.lose();
    return this.#finish({ state: 'done', token, request, head, upload, log: nameOf(token) });
  }

  /** Ends the answer where it is. Its readers see an end, but it never passes for whole. */
  stop(): Promise<void> {
    if (!this.#active) return this.#saved;
    const { token, request } = this.lease;
    return this.#finish({ state: 'stopped', token, request, ...this.#begun });
  }

  /** Breaks off the work if it still runs, and makes a last try at a save that has failed. */
  halt(): Promise<void> {
    if (!this.#active) return this.renew();
    this.worker?.onHalt();
    return this.lose();
  }

  /** The work is over and took effect, but its answer can never be replayed. */
  lose(): Promise<void> {
    if (!this.#active) return this.#saved;
    this.#log?.abort().catch(() => {});
    const { token, request } = this.lease;
    return this.#finish({ state: 'lost', token, request });
  }

  /** Lets the work run again. */
  release(): Promise<void> {
    if (this.#progress.state === 'released') return this.#saved;
    if (this.#active) this.worker?.onReleased();
    this.#progress = { state: 'released' };
    this.#restartExpiry();
    return this.#change();
  }

  /** The work goes on for the duplicates that wait already, but nothing more is stored for it. */
  disown(): void {
    if (!this.lease.held) return;
    this.lease.held = false;
    void this.#save();
  }

  /** Has `giveUp` called, in place of a release, as soon as nobody has read the work for `ms`. */
  whenUnread(ms: number, giveUp: () => void): void {
    this.#unread = { ms, giveUp };
    if (this.#readers === 0) this.#restartExpiry();
  }

  /** Returns the way to leave. */
  addReader(): () => void {
    this.#readers += 1;
    return () => this.removeReader();
  }

  /** The client that asked for the work is its first reader. */
  removeReader(): void {
    if ((this.#readers -= 1) > 0 || !this.#active) return;
    this.#restartExpiry();
    this.#hearRemoteReaders();
    this.onChange(this);
  }

  /** Lets go of work that nobody has read for `ttlMs`, or that could not be saved in that time. */
  expireIfDue(): void {
    if ((this.#active && this.#readers > 0) || this.#expiresAt > this.core.now()) return;
    if (this.#progress.state === 'released') return this.#settle();
    if (this.#active && this.#unread) return this.#unread.giveUp();
    void this.release();
  }

  /** Renews the lease, or repeats a save that failed. Never rejects. */
  async renew(): Promise<void> {
    return this.#saving ?? (this.settled ? undefined : this.#save());
  }

  /** Saves go one at a time, so that a late renewal cannot replace the answer. */
  #save(): Promise<void> {
    const saving = (this.#saving?.then(() => this.#saveNow()) ?? this.#saveNow()).then(() => {
      if (this.#saving === saving) this.#saving = undefined;
    });
    return (this.#saving = saving);
  }

  #change(): Promise<void> {
    this.#changed = true;
    const saving = this.#save();
    this.onChange(this);
    return saving;
  }

  #finish(record: Stored): Promise<void> {
    this.#progress = { state: 'ended', record };
    this.#restartExpiry();
    return this.#change();
  }

  async #saveNow(): Promise<void> {
    const { record } = this;
    const last = !this.#active;
    const changed = this.#changed;
    this.#changed = false;
    const log = changed && record && 'log' in record ? this.#log : undefined;
    const stopped = record?.state === 'stopped';
    try {
      // A record may point only at a log that every instance can read.
      if (log) await (last && !stopped ? log.end() : log.flush());
      await (record && this.lease.held ? this.lease.save(record, last) : this.lease.surrender());
      // Only now, or a duplicate would take the end of the log for the end of the answer.
      if (stopped) await log?.end();
      this.unsaved = false;
    } catch {
      this.#changed ||= changed;
      this.unsaved = true;
    }
    // Only now, or a duplicate would take the broken log for an answer that was lost.
    if (!record && this.#log) this.lease.log.delete().catch(() => {});
    if (this.unsaved) return this.onChange(this);
    if (changed) this.lease.announce();
    if (last) this.#settle();
  }

  #restartExpiry(): void {
    clearTimeout(this.#unread?.timer);
    const unread = this.#active ? this.#unread : undefined;
    this.#expiresAt = this.core.now() + (unread?.ms ?? this.lease.rules.ttlMs);
    // A timer may fire a little before the clock says that it is due.
    if (unread) unread.timer = setTimeout(() => this.expireIfDue(), unread.ms + 5).unref();
  }

  #settle(): void {
    this.settled = true;
    this.worker = undefined;
    this.#remoteReaders?.cancel();
    this.onChange(this);
  }

  #hearRemoteReaders(): void {
    const { core, lease } = this;
    if (!core.store.shared) return;
    this.#remoteReaders ??= core.store.subscribe(nameOf(lease.token), (message) => {
      if (message === 'reading' && this.#active) this.#restartExpiry();
    });
  }
}
