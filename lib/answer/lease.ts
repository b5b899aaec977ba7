import type { Request } from 'express';
import { budgetOwnerOf, type Caller } from '../registry/caller.js';
import type { Core } from '../registry/core.js';
import { headerBytesOf } from '../registry/running-work.js';
import type { Change, Log, LogWriter, Records, Written } from '../store/contract.js';
import type { Pulse } from './pulse.js';

/**
 * How long a holder with no pulse has to renew its lease. ioredis may take 5.2 s to reconnect after
 * an outage. With the pulse's own life it makes 8 s, which a duplicate's default `waitMs` outlasts.
 */
export const GRACE_MS = 5500;
/** A record that nobody asks for lasts this long with no renewal, and so outlasts an outage. */
export const LEASE_MS = 10 * 60_000;
/** A private store dies with its process, so there the lease need never run out. */
const PRIVATE_LEASE_MS = 365 * 24 * 3_600_000;
/** Other instances learn of quicker work by their first few polls, so it publishes nothing. */
const ANNOUNCE_AFTER_MS = 50;

/** One piece of work that must not run twice. */
export interface Work {
  owner: string;
  session: string | undefined;
  tenant: string | undefined;
  /** Whose limits it counts against. */
  budgetOwner: string;
  /** What the head of its request takes on the heap. */
  headerBytes: number;
  /** Names its record among the owner's. */
  id: string;
  /** The fingerprint of what was asked for. */
  request: string;
}

export function workOf(
  caller: Caller,
  req: Request | undefined,
  id: string,
  request: string,
): Work {
  const { owner, session, tenant } = caller;
  const [budgetOwner, headerBytes] = [budgetOwnerOf(caller), headerBytesOf(req)];
  return { owner, session, tenant, budgetOwner, headerBytes, id, request };
}

export interface Rules {
  records: Records;
  ttlMs: number;
  /** How long work goes on with no reader. Default: `ttlMs`. */
  unreadMs?: number;
  waitMs: number;
  maxKeysPerSession: number;
  maxResponseBytes: number;
}

/**
 * The work's record in the store. `token` tells one lease from the next, `head` is the encoded
 * status and headers, and `upload` is the digest of a request body that was not parsed, or empty.
 * `round` is that of its holder's pulse. `doubted` says that nobody renews it, and it will expire.
 */
export type Stored = { token: string; request: string; unreadMs?: number } & (
  | { state: 'running'; round?: number; doubted?: 1 }
  /** It took effect. Its log tells whether the answer is still coming, so no clock has to. */
  | { state: 'accepted'; log?: string; head?: string; upload?: string }
  | ({ state: 'done'; head: string; upload: string } & ({ body: Buffer } | { log: string }))
  /** It was stopped on purpose. Its log, if it has one, ends where the answer was cut. */
  | { state: 'stopped'; log?: string; head?: string; upload?: string }
  | { state: 'lost' }
);

/**
 * Names a lease's log, and its channel. There the lease says "changed" of its record, and other
 * instances say "reading" while they follow its answer.
 */
export function nameOf(token: string): string {
  return `answer:${token}`;
}

export function instanceOf(token: string): string {
  return token.split(':', 1)[0]!;
}

let serial = 0;

/** The right to write one record, for as long as the record carries this lease's token. */
export class Lease {
  readonly token: string;
  readonly request: string;
  /** False once the record is another's, or its session has ended. */
  held = true;
  /** The session whose end deletes the log. A turn's may be one that its key knows nothing of. */
  logSession: string | undefined;
  readonly #startedAt: number;

  constructor(
    private readonly core: Core,
    readonly work: Work,
    readonly rules: Rules,
    readonly pinned: boolean,
    private readonly pulse: Pulse,
  ) {
    this.token = `${core.instanceId}:${++serial}`;
    this.request = work.request;
    this.logSession = work.session;
    this.#startedAt = core.store.shared ? performance.now() : Infinity;
  }

  get log(): Log {
    return this.core.store.logs.at(this.work.owner, nameOf(this.token), this.core.now);
  }

  /** Writes the record, unless there is one. */
  take(): Promise<Written> {
    const { token, request } = this;
    return this.#put('absent', { state: 'running', token, request }, false);
  }

  /** Renews the lease, or ends it with the `last` record. */
  async save(record: Stored, last: boolean): Promise<void> {
    const { token, request, state } = record;
    let written = await this.#put({ field: 'token', is: token }, record, last);
    // After a pause or a restart of the store, the record may be gone with no successor.
    if (written.outcome === 'unmet' && !written.fields && this.held) {
      written = await this.#put('absent', record, last);
    }
    if (written.outcome === 'unmet') this.held = false;
    if (written.outcome === 'full' && state !== 'running' && state !== 'lost') {
      await this.save({ state: 'lost', token, request }, last);
    }
  }

  async surrender(): Promise<void> {
    const { core, work, token } = this;
    const when = { field: 'token', is: token };
    await this.rules.records.delete(work.owner, work.id, core.now(), when);
  }

  openLog(): LogWriter {
    const [session, tenant] = [this.logSession, this.work.tenant];
    // With no record, only the duplicates that were waiting already can find it.
    const ttlMs = this.held ? this.rules.ttlMs : GRACE_MS;
    const maxBytes = this.rules.maxResponseBytes;
    return this.log.open({ kind: 'bytes', maxBytes, ttlMs, session, tenant });
  }

  /** Wakes the duplicates that wait on other instances. They poll too, so this may fail. */
  announce(): void {
    const { store } = this.core;
    if (!store.shared || performance.now() - this.#startedAt < ANNOUNCE_AFTER_MS) return;
    store.publish(nameOf(this.token), 'changed').catch(() => {});
  }

  #put(when: Change['when'], record: Stored, last: boolean): Promise<Written> {
    const { core, rules } = this;
    const { owner, id, session, tenant } = this.work;
    const stamped = record.state === 'running' && core.store.shared;
    const set = stamped ? { ...record, round: this.pulse.round } : record;
    // Accepted work outlives its instance by `ttlMs`, or a crash would let it run again.
    const leaseMs = set.state === 'running' ? LEASE_MS : GRACE_MS + rules.ttlMs;
    const ttlMs = last ? rules.ttlMs : core.store.shared ? leaseMs : PRIVATE_LEASE_MS;
    const pinned = !last && this.pinned;
    const maxPerSession = last ? rules.maxKeysPerSession : undefined;
    const change = { when, replace: true, set, ttlMs, pinned, session, tenant, maxPerSession };
    return rules.records.write(owner, id, change, core.now());
  }
}
