import { setTimeout as sleep } from 'node:timers/promises';
import { inSlices } from '../in-slices.js';
import type { Core, Dropped, Part } from '../registry/core.js';
import { Quota } from '../registry/quota.js';
import { isDropped, isPrincipalOwner } from '../store/owner.js';
import { Claim } from './claim.js';
import { Lease, type Rules, type Stored, type Work } from './lease.js';
import { BEAT_EVERY_MS, Pulse } from './pulse.js';
import { WaitingRoom } from './waiting-room.js';

/** What a slow keyed write takes on the heap, as measured. A turn has two claims, and takes less. */
const BYTES_PER_CLAIM = 12 * 1024;
const RETRY_SAVE_MS = 100;
/** The store cannot evict a pinned record, so a crowd of addresses gets only this many. */
const MAX_PINNED_FOR_ADDRESSES = 1000;
/** Only the first attempts of an outage are sent at all, so the later ones need no undoing. */
const MAX_UNCERTAIN_LEASES = 1000;

export type Taken =
  | { outcome: 'claimed'; claim: Claim }
  | { outcome: 'held'; record: Stored }
  | { outcome: 'too-many' | 'full' | 'draining' };

/** Opens this process's claims, and looks after each until the store needs nothing more of it. */
export class Upkeep implements Part {
  readonly room: WaitingRoom;
  readonly pulse: Pulse;
  readonly #byId = new Map<string, Claim>();
  /** Each claim with the way to give back its share of the limits. */
  readonly #unsettled = new Map<Claim, () => void>();
  /** Leases whose first write failed, and may have landed all the same. */
  readonly #uncertain = new Set<Lease>();
  readonly #running = new Quota({ each: 10_000, total: 100_000 });
  #pinnedForAddresses = 0;
  #taking = 0;
  #timer: NodeJS.Timeout | undefined;
  #onDrained: (() => void) | undefined;
  #retrying = false;
  #closed = false;

  constructor(private readonly core: Core) {
    this.room = new WaitingRoom(core);
    this.pulse = new Pulse(core);
  }

  claimOf(id: string): Claim | undefined {
    return this.#byId.get(id);
  }

  /** Claims the work, unless the store has a record of it. */
  async take(work: Work, rules: Rules): Promise<Taken> {
    if (this.core.draining) return { outcome: 'draining' };
    const forAddress = !isPrincipalOwner(work.budgetOwner);
    const pin = Number(forAddress && this.#pinnedForAddresses < MAX_PINNED_FOR_ADDRESSES);
    const lease = new Lease(this.core, work, rules, !forAddress || pin > 0, this.pulse);
    this.#pinnedForAddresses += pin;
    this.#taking += 1;
    this.#startTending();
    try {
      const written = await lease.take();
      if (written.outcome === 'full') return { outcome: 'full' };
      if (written.outcome === 'unmet') return { outcome: 'held', record: written.fields as Stored };
      // Only now is it known to be no replay, which a caller at its limit still gets.
      const taken = this.#open(lease, pin);
      if (taken.outcome !== 'claimed') await lease.surrender();
      return taken;
    } catch (error) {
      if (this.#uncertain.size < MAX_UNCERTAIN_LEASES) this.#uncertain.add(lease);
      this.#undo(lease);
      throw error;
    } finally {
      this.#pinnedForAddresses -= pin;
      this.#taking -= 1;
      this.#checkDrained();
    }
  }

  endSession(dropped: Dropped): void {
    for (const claim of this.#unsettled.keys()) {
      const { work, logSession: session } = claim.lease;
      if (isDropped(work, dropped) || isDropped({ ...work, session }, dropped)) claim.disown();
    }
  }

  forget(dropped: Dropped): void {
    this.endSession(dropped);
  }

  reset(): void {
    for (const claim of this.#unsettled.keys()) claim.disown();
  }

  drain(): Promise<void> {
    this.room.dismissAll();
    for (const claim of this.#unsettled.keys()) claim.worker?.onDrain();
    return new Promise((resolve) => {
      this.#onDrained = resolve;
      this.#checkDrained();
    });
  }

  /** What is left may have taken effect, so it must not run again. */
  async close(): Promise<void> {
    this.#closed = true;
    clearInterval(this.#timer);
    await Promise.all([...this.#unsettled.keys()].map((claim) => claim.halt()));
  }

  #open(lease: Lease, pin: number): Taken {
    if (this.core.draining) return { outcome: 'draining' };
    const { id, budgetOwner, headerBytes } = lease.work;
    const uncount = this.#running.take(budgetOwner);
    if (!uncount) return { outcome: 'too-many' };
    const giveBack = this.core.running.take('claim', budgetOwner, BYTES_PER_CLAIM + headerBytes);
    if (!giveBack) {
      uncount();
      return { outcome: 'full' };
    }
    const claim = new Claim(this.core, lease, this.#onChange);
    this.#pinnedForAddresses += pin;
    this.#unsettled.set(claim, () => {
      uncount();
      giveBack();
      this.#pinnedForAddresses -= pin;
    });
    this.#byId.get(id)?.disown();
    this.#byId.set(id, claim);
    return { outcome: 'claimed', claim };
  }

  readonly #onChange = (claim: Claim): void => {
    const { id } = claim.lease.work;
    if (claim.settled) {
      this.#unsettled.get(claim)?.();
      this.#unsettled.delete(claim);
      if (this.#byId.get(id) === claim) this.#byId.delete(id);
      this.#checkDrained();
    } else if (claim.unsaved) void this.#retrySaves();
    this.room.wake(id);
  };

  #checkDrained(): void {
    if (this.#unsettled.size + this.#taking === 0) this.#onDrained?.();
  }

  #startTending(): void {
    if (this.#timer) return;
    this.pulse.beat();
    this.#timer = setInterval(() => this.#tend(), BEAT_EVERY_MS).unref();
  }

  #tend(): void {
    for (const lease of this.#uncertain) this.#undo(lease);
    if (this.#unsettled.size + this.#uncertain.size + this.#taking === 0) {
      clearInterval(this.#timer);
      this.#timer = undefined;
      return;
    }
    this.pulse.round += 1;
    this.pulse.beat();
    void inSlices(this.#unsettled.keys(), (claim) => {
      if (claim.settled) return;
      claim.expireIfDue();
      if (this.core.store.shared) void claim.renew();
    });
  }

  #undo(lease: Lease): void {
    lease.surrender().then(
      () => this.#uncertain.delete(lease),
      () => {},
    );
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
      if (probe.unsaved) continue;
      this.pulse.beat();
      for (const claim of unsaved) if (claim.unsaved) void claim.renew();
    }
    this.#retrying = false;
  }
}
