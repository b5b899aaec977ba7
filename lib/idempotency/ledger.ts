import type { EventEmitter } from 'node:events';
import { andThen, type Awaitable } from '../awaitable.js';
import type { Core } from '../registry/core.js';
import { StoreUnavailableError } from '../store/contract.js';
import type { Claim } from './claim.js';
import { Claims } from './claims.js';
import { Lease } from './lease.js';
import { type Refusal, refusal } from './refusals.js';
import { WaitingRoom } from './waiting-room.js';
import type { Answer, Rules, Stored, Write } from './write.js';

/** Another instance's claim is polled, since one that was killed announces nothing. */
const FIRST_POLL_MS = 10;
const SLOWEST_POLL_MS = 250;

export type Admission =
  | { outcome: 'claimed'; claim: Claim }
  | { outcome: 'replay'; answer: Answer }
  /** The answer is still being written, in this process. */
  | { outcome: 'follow'; claim: Claim }
  | Refusal;

/** With no `claim`, the write runs on another instance. */
type Attempt = Admission | { outcome: 'busy'; claim?: Claim };

const ledgers = new WeakMap<Core, Ledger>();

/** Guards on one registry share a ledger, and so its limits. */
export function ledgerOf(core: Core): Ledger {
  const ledger = ledgers.get(core) ?? new Ledger(core);
  ledgers.set(core, ledger);
  return ledger;
}

/** Decides which of the writes under one key runs, and what the others get. */
export class Ledger {
  readonly waitingRoom = new WaitingRoom();
  readonly #claims: Claims;

  constructor(private readonly core: Core) {
    this.#claims = new Claims(core);
    core.attach(this.waitingRoom);
  }

  /** A duplicate stops waiting when `client` emits `close`. */
  admit(write: Write, rules: Rules, client?: EventEmitter): Awaitable<Admission> {
    return andThen(this.#attempt(write, rules), (attempt) =>
      attempt.outcome === 'busy' ? this.#wait(write, rules, attempt.claim, client) : attempt,
    );
  }

  #attempt(write: Write, rules: Rules): Awaitable<Attempt> {
    const local = this.#claims.find(write.id);
    if (local) return judgeClaim(local, write);

    const lease = new Lease(this.core, write);
    return andThen(
      lease.take(),
      (written): Awaitable<Attempt> => {
        if (written.outcome === 'full') return refusal('idempotency_store_full');
        if (written.outcome === 'unmet') return this.#judge(written.fields as Stored, write);
        // Only now is it known to be no replay, which a holder at its limit still gets.
        const claim = this.#claims.open(lease, rules);
        if (claim) return { outcome: 'claimed', claim };
        return andThen(lease.surrender(), () => refusal('idempotency_too_many_running'));
      },
      (error) => {
        // A write that timed out may still land.
        void lease.surrender();
        if (error instanceof StoreUnavailableError) return refusal('store_unavailable');
        throw error;
      },
    );
  }

  #judge(stored: Stored, write: Write): Attempt {
    // A duplicate in this process may have won while the store was answering.
    const local = this.#claims.find(write.id);
    if (local) return judgeClaim(local, write);

    if (stored.request !== write.request) return refusal('idempotency_key_reused');
    if (stored.state === 'done') return { outcome: 'replay', answer: stored };
    const alive = stored.state === 'accepted' && stored.aliveUntil > this.core.now();
    if (alive || stored.state === 'running') return { outcome: 'busy' };
    return refusal('idempotency_not_replayable');
  }

  async #wait(
    write: Write,
    rules: Rules,
    rival: Claim | undefined,
    client: EventEmitter | undefined,
  ): Promise<Admission> {
    let waiting = true;
    let wake = () => {};
    const giveUp = () => {
      waiting = false;
      wake();
    };
    const leave = this.waitingRoom.enter(write, giveUp);
    if (!leave) return refusal('idempotency_in_progress');
    const deadline = setTimeout(giveUp, rules.waitMs);
    client?.once('close', giveUp);

    try {
      for (let pollMs = FIRST_POLL_MS; waiting; pollMs = Math.min(2 * pollMs, SLOWEST_POLL_MS)) {
        const woken = new Promise<void>((resolve) => (wake = resolve));
        const cancel = wakeOnChange(rival, write, pollMs, wake);
        await woken;
        cancel();
        if (!waiting) break;

        const attempt = await (rival && rival.state !== 'released'
          ? judgeClaim(rival, write)
          : this.#attempt(write, rules));
        if (attempt.outcome !== 'busy') return attempt;
        rival = attempt.claim;
      }
      return refusal('idempotency_in_progress');
    } finally {
      leave();
      clearTimeout(deadline);
      client?.off('close', giveUp);
    }
  }
}

function judgeClaim(claim: Claim, write: Write): Attempt {
  const { state, head, upload, recording } = claim;
  if (claim.lease.write.request !== write.request) return refusal('idempotency_key_reused');
  if (state === 'running') return { outcome: 'busy', claim };
  if (!recording || claim.patienceMs <= 0) return refusal('idempotency_not_replayable');
  if (upload === undefined) return { outcome: 'busy', claim };
  if (state === 'accepted') return { outcome: 'follow', claim };
  return { outcome: 'replay', answer: { head, upload, body: recording.whole() } };
}

function wakeOnChange(
  rival: Claim | undefined,
  write: Write,
  pollMs: number,
  wake: () => void,
): () => void {
  if (!rival) {
    const poll = setTimeout(wake, pollMs);
    return () => clearTimeout(poll);
  }
  // The rival may have moved on since it was found busy.
  if (judgeClaim(rival, write).outcome !== 'busy') wake();
  return rival.watch(wake);
}
