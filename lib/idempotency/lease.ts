import { andThen, type Awaitable } from '../awaitable.js';
import type { Core } from '../registry/core.js';
import type { Change, Written } from '../store/contract.js';
import type { Stored, Write } from './write.js';

/** Shorter than the default `waitMs`, so that a waiting duplicate outlasts a killed instance. */
const SHARED_LEASE_MS = 8000;
/** A private store dies with its process, so there the lease need never run out. */
const PRIVATE_LEASE_MS = 365 * 24 * 3_600_000;
export const RENEW_EVERY_MS = SHARED_LEASE_MS / 4;

export type Terms = Pick<Change, 'ttlMs' | 'pinned' | 'maxPerSession'>;

let serial = 0;

/** The right to write one record, for as long as the record carries this lease's token. */
export class Lease {
  readonly token: string;
  readonly ms: number;
  #held = true;

  constructor(
    private readonly core: Core,
    readonly write: Write,
  ) {
    this.token = `${core.instanceId}:${++serial}`;
    this.ms = core.store.shared ? SHARED_LEASE_MS : PRIVATE_LEASE_MS;
  }

  take(): Awaitable<Written> {
    const record: Stored = { state: 'running', token: this.token, request: this.write.request };
    return this.#put('absent', record, { ttlMs: this.ms, pinned: true });
  }

  /** `unmet` means that the key is no longer this lease's. */
  save(record: Stored, terms: Terms): Awaitable<Written> {
    if (!this.#held) return { outcome: 'unmet', fields: undefined };
    return andThen(this.#put({ field: 'token', is: this.token }, record, terms), (written) => {
      // After a pause or a restart of the store, the key may be free with no successor.
      const lapsed = written.outcome === 'unmet' && !written.fields && this.#held;
      return lapsed ? this.#put('absent', record, terms) : written;
    });
  }

  /** Never rejects: if the store cannot be reached, the record runs out by itself. */
  surrender(): Awaitable<void> {
    this.#held = false;
    const { owner, id } = this.write;
    const when = { field: 'token', is: this.token };
    const deleted = this.core.idempotencyRecords.delete(owner, id, this.core.now(), when);
    return andThen(deleted, ignore, ignore);
  }

  #put(when: Change['when'], set: Stored, terms: Terms): Awaitable<Written> {
    const { owner, id, session } = this.write;
    const { ttlMs, pinned, maxPerSession } = terms;
    const change = { when, replace: true, set, ttlMs, pinned, session, maxPerSession };
    return this.core.idempotencyRecords.write(owner, id, change, this.core.now());
  }
}

function ignore(): void {}
