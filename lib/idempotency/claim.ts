import { andThen, type Awaitable } from '../awaitable.js';
import type { Core } from '../registry/core.js';
import type { Lease, Terms } from './lease.js';
import type { OpenRecordings } from './open-recordings.js';
import { Recording } from './recording.js';
import type { Rules, Stored } from './write.js';

/** What a claim needs of the place that keeps it. */
export interface ClaimKeeper {
  readonly core: Core;
  readonly recordings: OpenRecordings;
  /** Asks for `tend` to be called from now on. */
  startTending(): void;
  /** The claim runs on, but new requests no longer find it. */
  dropKey(claim: Claim): void;
  forget(claim: Claim): void;
}

/** A write that runs in this process: its progress, its answer so far, and its record's upkeep. */
export class Claim {
  state: 'running' | 'accepted' | 'ended' | 'released' = 'running';
  head = '';
  /** As in `Answer`, or undefined while the request body is still arriving. */
  upload: string | undefined = '';
  /** Undefined once the answer cannot be replayed. */
  recording: Recording | undefined;
  /** Both are set when the client goes. */
  #expiresAt = Infinity;
  #brokenAt = Infinity;
  #watchers: Set<() => void> | undefined;
  #saving: Awaitable<void> = undefined;
  #unsaved = false;

  constructor(
    private readonly keeper: ClaimKeeper,
    readonly lease: Lease,
    private readonly rules: Rules,
  ) {
    this.recording = new Recording(rules.maxResponseBytes);
  }

  get holder(): string {
    return this.lease.write.holder;
  }

  get expired(): boolean {
    return this.#expiresAt <= this.keeper.core.now();
  }

  /** How much longer the answer may stay silent before it counts as broken off. */
  get patienceMs(): number {
    if (!this.recording) return 0;
    return this.state === 'ended' ? Infinity : this.#brokenAt - this.keeper.core.now();
  }

  /** Calls back after each change, until the returned function is called. */
  watch(watcher: () => void): () => void {
    const watchers = (this.#watchers ??= new Set()).add(watcher);
    return () => watchers.delete(watcher);
  }

  /** The write took effect, and must never run again. `ending`: `end` follows at once. */
  accept(head: string, ending: boolean): void {
    if (this.state !== 'running') return;
    this.state = 'accepted';
    this.head = head;
    if (ending) return;
    this.#heard();
    void this.#save();
  }

  append(chunk: string | Uint8Array, encoding?: BufferEncoding, ending = false): void {
    const { recording } = this;
    if (!recording) return;
    if (!recording.append(chunk, encoding)) return this.lose();
    if (ending) return;
    this.keeper.recordings.charge(this, recording.capacity);
    this.#heard();
  }

  uploaded(digest: string): void {
    this.upload = digest;
    this.#notify();
  }

  /** Stores the answer. Never rejects: if the store is down, `tend` tries again. */
  end(): Awaitable<void> {
    if (this.state !== 'accepted') return;
    if (this.upload === undefined) this.#discard();
    this.state = 'ended';
    this.#expiresAt = this.keeper.core.now() + this.rules.ttlMs;
    return andThen(this.#save(), () => this.#notify());
  }

  /** The answer can never be replayed. The key stays taken. */
  lose(): void {
    this.#discard();
    void this.#save();
    this.#notify();
  }

  /** Frees the key. */
  release(): Awaitable<void> {
    this.state = 'released';
    this.#discard();
    this.keeper.forget(this);
    return andThen(this.lease.surrender(), () => this.#notify());
  }

  /** The client has gone. The handler may still finish, so the key stays taken for `ttlMs`. */
  abandon(): void {
    if (this.state === 'ended' || this.state === 'released') return;
    this.#expiresAt = this.keeper.core.now() + this.rules.ttlMs;
    this.#heard();
    this.keeper.startTending();
    void this.#save();
  }

  /** An abandoned answer counts as broken off from now, until the handler writes again. */
  stall(): void {
    if (this.state !== 'accepted') return;
    this.#brokenAt = -Infinity;
    void this.#save();
    this.#notify();
  }

  /** Renews the lease, repeats a save that failed, or lets go of a key that is past its time. */
  tend(): void {
    // A record that says "broken off" stays true without renewal.
    const renewable =
      this.#expiresAt === Infinity || this.state === 'running' || this.patienceMs > 0;
    if (this.expired) void this.release();
    else if (this.#unsaved || (renewable && this.keeper.core.store.shared)) void this.#save();
  }

  #heard(): void {
    if (this.#expiresAt < Infinity) this.#brokenAt = this.keeper.core.now() + this.rules.waitMs;
    this.#notify();
  }

  #notify(): void {
    if (this.#watchers) for (const watcher of this.#watchers) watcher();
  }

  #discard(): void {
    this.keeper.recordings.discharge(this);
    this.recording = undefined;
  }

  /** Saves go one at a time, so that a late renewal cannot replace the answer. */
  #save(): Awaitable<void> {
    return (this.#saving = andThen(this.#saving, () => this.#saveNow()));
  }

  #saveNow(): Awaitable<void> {
    if (this.state === 'released') return;
    const final = this.state === 'ended';
    return andThen(
      this.lease.save(this.#record(), this.#terms()),
      ({ outcome }) => {
        this.#unsaved = false;
        if (outcome === 'full' && this.recording) {
          this.#discard();
          return this.#saveNow();
        }
        if (!final) return outcome === 'unmet' ? this.keeper.dropKey(this) : undefined;
        this.keeper.recordings.discharge(this);
        this.keeper.forget(this);
      },
      () => void (this.#unsaved = true),
    );
  }

  #record(): Stored {
    const { state, head, upload = '', recording } = this;
    const { token, write, ms } = this.lease;
    const { request } = write;
    if (state === 'running') return { state, token, request };
    if (!recording) return { state: 'lost', token, request };
    if (state === 'ended') {
      return { state: 'done', token, request, head, upload, body: recording.whole() };
    }
    const aliveUntil = this.keeper.core.now() + Math.max(0, Math.min(ms, this.patienceMs));
    return { state: 'accepted', token, request, aliveUntil };
  }

  #terms(): Terms {
    const { ttlMs, maxKeysPerSession } = this.rules;
    if (this.state === 'ended') return { ttlMs, maxPerSession: maxKeysPerSession };
    // An accepted write outlives its instance, or a crash would let it run again.
    const wanted = this.state === 'running' ? this.lease.ms : this.lease.ms + ttlMs;
    const left = Math.max(1, Math.ceil(this.#expiresAt - this.keeper.core.now()));
    return { ttlMs: Math.min(wanted, left), pinned: true };
  }
}
