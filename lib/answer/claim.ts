import type { Core } from '../registry/core.js';
import { type LogWriter, PAGE_BYTES, type Subscription } from '../store/contract.js';
import { type Lease, nameOf, type Stored } from './lease.js';

/**
 * ```
 * running ──keep, append──▶ accepted ──end, lose──▶ ended
 *    └────────────────end, lose─────────────────────▶
 * ```
 * `release` leads from each of these to `released`.
 */
type Progress =
  | { state: 'running' }
  | { state: 'accepted' }
  | { state: 'ended'; record: Stored }
  | { state: 'released' };

/** Work that runs in this process: its progress, its answer, and the upkeep of its record. */
export class Claim {
  /** Called if the claim is released before its end, as it is when nobody reads it for `ttlMs`. */
  onReleased: (() => void) | undefined;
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
    const begun = { state: 'accepted', token, request, log: nameOf(token) } as const;
    const [head, upload] = [this.#head, this.#upload];
    return head === undefined || upload === undefined ? begun : { ...begun, head, upload };
  }

  /** Whether a duplicate could still get the whole answer. */
  get replayable(): boolean {
    return this.#progress.state !== 'released' && !this.#log?.broken;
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
    this.#hearRemoteReaders();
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
    if (!this.#log && size <= PAGE_BYTES) {
      const body = copyOf(chunk, size);
      return this.#finish({ state: 'done', token, request, head, upload, body });
    }
    const log = (this.#log ??= this.lease.openLog());
    log.append(chunk);
    if (log.broken) return this.lose();
    return this.#finish({ state: 'done', token, request, head, upload, log: nameOf(token) });
  }

  /** The work is over and took effect, but its answer can never be replayed. */
  lose(): Promise<void> {
    if (!this.#active) return this.#saved;
    this.#log?.abort().catch(ignore);
    const { token, request } = this.lease;
    return this.#finish({ state: 'lost', token, request });
  }

  /** Lets the work run again. */
  release(): Promise<void> {
    if (this.#progress.state === 'released') return this.#saved;
    this.#progress = { state: 'released' };
    this.onReleased?.();
    this.#restartExpiry();
    return this.#change();
  }

  /** The work goes on for the duplicates that wait already, but nothing more is stored for it. */
  disown(): void {
    if (!this.lease.held) return;
    this.lease.held = false;
    void this.#save();
  }

  addReader(): void {
    this.#readers += 1;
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
    this.onReleased = undefined;
    return this.#change();
  }

  async #saveNow(): Promise<void> {
    const { record } = this;
    const last = !this.#active;
    const changed = this.#changed;
    this.#changed = false;
    try {
      // A record may point only at a log that every instance can read.
      if (changed && record && 'log' in record)
        await (last ? this.#log!.end() : this.#log!.flush());
      await (record && this.lease.held ? this.lease.save(record, last) : this.lease.surrender());
      this.unsaved = false;
    } catch {
      this.#changed ||= changed;
      this.unsaved = true;
    }
    // Only now, or a duplicate would take the broken log for an answer that was lost.
    if (!record && this.#log) this.lease.log.delete().catch(ignore);
    if (this.unsaved) return this.onChange(this);
    if (changed) this.lease.announce();
    if (last) this.#settle();
  }

  #restartExpiry(): void {
    this.#expiresAt = this.core.now() + this.lease.rules.ttlMs;
  }

  #settle(): void {
    this.settled = true;
    this.#remoteReaders?.cancel();
    this.onChange(this);
  }

  #hearRemoteReaders(): void {
    const { core, lease } = this;
    if (!core.store.shared || !this.#log || this.#readers > 0) return;
    this.#remoteReaders ??= core.store.subscribe(nameOf(lease.token), (message) => {
      if (message === 'reading' && this.#active) this.#restartExpiry();
    });
  }
}

/** Never from Node's pool, where a few stored bytes would keep a whole slab alive. */
function copyOf(chunk: string | Uint8Array, size: number): Buffer {
  const copy = Buffer.allocUnsafeSlow(size);
  if (typeof chunk === 'string') copy.write(chunk);
  else copy.set(chunk);
  return copy;
}

function ignore(): void {}
