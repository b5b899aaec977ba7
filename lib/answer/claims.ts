import type { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Core, Part, SessionName } from '../registry/core.js';
import { Quota } from '../registry/quota.js';
import { type Log, StoreUnavailableError, type Subscription } from '../store/contract.js';
import { isPrincipalOwner, reaches } from '../store/owner.js';
import { Claim } from './claim.js';
import { Lease, LEASE_MS, nameOf, type Rules, type Stored, type Work } from './lease.js';
import { WaitingRoom } from './waiting-room.js';

const RENEW_EVERY_MS = LEASE_MS / 4;
const RETRY_SAVE_MS = 100;
/** Work on another instance is polled too, since one that was killed announces nothing. */
const FIRST_POLL_MS = 10;
const SLOWEST_POLL_MS = 500;
/** The store cannot evict a pinned record, so a crowd of addresses gets only this many. */
const MAX_PINNED_FOR_ADDRESSES = 1000;

export interface Answer {
  token: string;
  head: string;
  upload: string;
  body: Buffer | Log;
  /** It is still being written. */
  live: boolean;
}

/** Why work neither runs nor has an answer to give. */
export type Obstacle =
  /** It is still running, and the duplicate can wait no longer. */
  | 'busy'
  /** The same id was used for another request. */
  | 'mismatch'
  /** It took effect, but its answer broke off or could not be kept. */
  | 'lost'
  | 'too-many'
  | 'full'
  | 'unavailable';

export type Admission =
  | { outcome: 'claimed'; claim: Claim }
  | { outcome: 'answered'; answer: Answer }
  | { outcome: Obstacle };

/** `rival` is the claim to wait for, or its token if it is on another instance. */
type Attempt = Admission | { outcome: 'wait'; rival: Claim | string };

/** Decides which request runs a piece of work and what the others get, and tends those that run. */
export class Claims implements Part {
  readonly #byId = new Map<string, Claim>();
  /** Each claim until it has settled, with the way to give back its share of the limits. */
  readonly #unsettled = new Map<Claim, () => void>();
  readonly #running = new Quota({ each: 10_000, total: 100_000 });
  readonly #room = new WaitingRoom();
  #pinnedForAddresses = 0;
  #timer: NodeJS.Timeout | undefined;
  #retrying = false;
  #closed = false;

  constructor(private readonly core: Core) {}

  /** A duplicate stops waiting when `client` emits `close`. */
  async admit(work: Work, rules: Rules, client?: EventEmitter): Promise<Admission> {
    try {
      const attempt = await this.#attempt(work, rules, this.#byId.get(work.id));
      if (attempt.outcome !== 'wait') return attempt;
      return await this.#wait(work, rules, attempt.rival, client);
    } catch (error) {
      if (error instanceof StoreUnavailableError) return { outcome: 'unavailable' };
      throw error;
    }
  }

  /** Counts a reader of a live answer until the returned function is called, if there is room. */
  follow(work: Work, rules: Rules, { token }: Answer, dismiss: () => void) {
    const leave = this.#room.enter(work, { dismiss });
    if (!leave) return undefined;
    const claim = this.#byId.get(work.id);
    if (claim?.lease.token === token) {
      claim.addReader();
      return () => (leave(), claim.removeReader());
    }
    const report = () => void this.core.store.publish(nameOf(token), 'reading').catch(() => {});
    const timer = setInterval(report, Math.min(rules.ttlMs / 4, 60_000)).unref();
    report();
    return () => (leave(), clearInterval(timer));
  }

  endSession({ owner, session, tenant }: SessionName): void {
    for (const claim of this.#unsettled.keys()) {
      const { work } = claim.lease;
      const ended = work.owner === owner && work.session === session;
      if (ended && reaches(tenant, work.tenant)) claim.disown();
    }
  }

  reset(): void {
    for (const claim of this.#unsettled.keys()) claim.disown();
  }

  close(): void {
    this.#closed = true;
    clearInterval(this.#timer);
    this.#room.dismissAll();
  }

  /** `awaited`: the duplicate was waiting for `local` already, and gets its answer in any case. */
  async #attempt(work: Work, rules: Rules, local?: Claim, awaited = false): Promise<Attempt> {
    if (local) {
      local.expireIfDue();
      const record = local.lease.held || awaited ? local.record : undefined;
      if (record) return this.#judge(work, record, local);
      // Its record is on the way out of the store.
      await local.renew();
    }

    const forAddress = !isPrincipalOwner(work.budgetOwner);
    const pin = Number(forAddress && this.#pinnedForAddresses < MAX_PINNED_FOR_ADDRESSES);
    const lease = new Lease(this.core, work, rules, !forAddress || pin > 0);
    this.#pinnedForAddresses += pin;
    try {
      const written = await lease.take();
      if (written.outcome === 'written') {
        // Only now is it known to be no replay, which a caller at its limit still gets.
        const claim = this.#open(lease, pin);
        if (claim) return { outcome: 'claimed', claim };
        await lease.surrender();
        return { outcome: 'too-many' };
      }
      if (written.outcome === 'full') return { outcome: 'full' };
      // A duplicate in this process may have won while the store was answering.
      const stored = written.fields as Stored;
      const winner = this.#byId.get(work.id);
      if (winner?.lease.token !== stored.token) return await this.#judge(work, stored);
      return await this.#judge(work, winner.record ?? stored, winner);
    } catch (error) {
      // A write that timed out may have landed.
      lease.surrender().catch(() => {});
      throw error;
    } finally {
      this.#pinnedForAddresses -= pin;
    }
  }

  /** Undefined if too much is running already. */
  #open(lease: Lease, pin: number): Claim | undefined {
    const { id, budgetOwner } = lease.work;
    const giveBack = this.#running.take(budgetOwner);
    if (!giveBack) return undefined;
    const claim = new Claim(this.core, lease, this.#onChange);
    this.#pinnedForAddresses += pin;
    this.#unsettled.set(claim, () => (giveBack(), (this.#pinnedForAddresses -= pin)));
    this.#byId.get(id)?.disown();
    this.#byId.set(id, claim);
    this.#startTending();
    return claim;
  }

  /** What a duplicate gets, whether the record is the store's or that of a `local` claim. */
  async #judge(work: Work, record: Stored, local?: Claim): Promise<Attempt> {
    const { token } = record;
    const wait = { outcome: 'wait', rival: local ?? token } as const;
    if (record.request !== work.request) return { outcome: 'mismatch' };
    if (record.state === 'running') return wait;
    if (record.state === 'lost') return { outcome: 'lost' };
    const { head, upload } = record;
    const answered = (body: Buffer | Log, live: boolean): Attempt =>
      head === undefined || upload === undefined
        ? wait
        : { outcome: 'answered', answer: { token, head, upload, body, live } };
    if ('body' in record) return answered(record.body, false);
    if (record.log === undefined) return { outcome: 'lost' };

    const { store, idempotencyRecords, now } = this.core;
    const log = store.logs.at(work.owner, record.log, now);
    const state = (await log.read(Infinity))?.state ?? 'broken';
    if (state !== 'broken') return answered(log, state === 'open' && record.state === 'accepted');
    // Work that has just been released takes its log with it, and may run again.
    const current = local
      ? local.record
      : await idempotencyRecords.read(work.owner, work.id, now());
    return current?.token === token ? { outcome: 'lost' } : wait;
  }

  async #wait(work: Work, rules: Rules, first: Claim | string, client?: EventEmitter) {
    let [waiting, woken, resume] = [true, false, () => {}];
    const wake = () => ((woken = true), resume());
    const dismiss = () => ((waiting = false), wake());
    const leave = this.#room.enter(work, { wake, dismiss });
    if (!leave) return { outcome: 'busy' } as const;
    const deadline = setTimeout(dismiss, rules.waitMs);
    client?.once('close', dismiss);
    let rival = first;
    let heard: Subscription | undefined;
    let poll: NodeJS.Timeout | undefined;
    let pollMs = FIRST_POLL_MS;
    // A claim in this process may have moved on since it was judged.
    woken = rival instanceof Claim;

    try {
      for (;;) {
        if (typeof rival === 'string') {
          heard ??= this.core.store.subscribe(nameOf(rival), wake);
          poll = setTimeout(wake, pollMs);
          pollMs = Math.min(2 * pollMs, SLOWEST_POLL_MS);
        }
        if (!woken) await new Promise<void>((resolve) => (resume = resolve));
        clearTimeout(poll);
        if (!waiting) return { outcome: 'busy' } as const;
        woken = false;

        const awaited = rival instanceof Claim && rival.record ? rival : undefined;
        const local = awaited ?? this.#byId.get(work.id);
        const attempt = await this.#attempt(work, rules, local, awaited !== undefined);
        if (attempt.outcome !== 'wait') return attempt;
        if (attempt.rival === rival) continue;
        heard?.cancel();
        [rival, heard, pollMs] = [attempt.rival, undefined, FIRST_POLL_MS];
      }
    } finally {
      leave();
      heard?.cancel();
      clearTimeout(deadline);
      client?.off('close', dismiss);
    }
  }

  readonly #onChange = (claim: Claim): void => {
    const { id } = claim.lease.work;
    if (claim.settled) {
      this.#unsettled.get(claim)?.();
      this.#unsettled.delete(claim);
      if (this.#byId.get(id) === claim) this.#byId.delete(id);
    } else if (claim.unsaved) void this.#retrySaves();
    this.#room.wake(id);
  };

  #startTending(): void {
    if (!this.#closed) this.#timer ??= setInterval(() => this.#tend(), RENEW_EVERY_MS).unref();
  }

  #tend(): void {
    for (const claim of this.#unsettled.keys()) {
      claim.expireIfDue();
      if (this.core.store.shared) void claim.renew();
    }
    if (this.#unsettled.size > 0) return;
    clearInterval(this.#timer);
    this.#timer = undefined;
  }

  /** One save at a time probes the store, and the first that lands lets all the others follow. */
  async #retrySaves(): Promise<void> {
    if (this.#retrying) return;
    this.#retrying = true;
    for (let round = 0; ; round += 1) {
      await sleep(RETRY_SAVE_MS, undefined, { ref: false });
      const unsaved = [...this.#unsettled.keys()].filter((claim) => claim.unsaved);
      const probe = unsaved[round % unsaved.length];
      if (!probe || this.#closed) break;
      await probe.renew();
      if (!probe.unsaved) for (const claim of unsaved) if (claim.unsaved) void claim.renew();
    }
    this.#retrying = false;
  }
}
