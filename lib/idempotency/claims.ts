import type { Core, Part, SessionName, Snapshot } from '../registry/core.js';
import { Claim, type ClaimKeeper } from './claim.js';
import { type Lease, RENEW_EVERY_MS } from './lease.js';
import { OpenRecordings } from './open-recordings.js';
import { Totals } from './totals.js';
import type { Rules } from './write.js';

/** A running claim is never evicted, so no holder may fill the store with them. About 6 MB. */
const MAX_RUNNING_PER_HOLDER = 10_000;

/** The claims that run in this process, and the one timer that tends them all. */
export class Claims implements ClaimKeeper, Part {
  readonly recordings = new OpenRecordings();
  readonly #byId = new Map<string, Claim>();
  /** Their keys are gone, but duplicates that were waiting already still get their answers. */
  readonly #keyless = new Set<Claim>();
  readonly #running = new Totals();
  #timer: NodeJS.Timeout | undefined;
  #closed = false;

  constructor(readonly core: Core) {
    core.attach(this);
  }

  find(id: string): Claim | undefined {
    const claim = this.#byId.get(id);
    if (!claim?.expired) return claim;
    void claim.release();
    return undefined;
  }

  /** Undefined if the lease's holder has too many running already. */
  open(lease: Lease, rules: Rules): Claim | undefined {
    const { id, holder } = lease.write;
    if (this.#running.of(holder) >= MAX_RUNNING_PER_HOLDER) return undefined;
    this.#running.add(holder, 1);
    const claim = new Claim(this, lease, rules);
    const superseded = this.#byId.get(id);
    if (superseded) this.dropKey(superseded);
    this.#byId.set(id, claim);
    if (this.core.store.shared) this.startTending();
    return claim;
  }

  dropKey(claim: Claim): void {
    if (!this.#unlist(claim)) return;
    this.#keyless.add(claim);
    void claim.lease.surrender();
  }

  forget(claim: Claim): void {
    if (this.#unlist(claim) || this.#keyless.delete(claim)) this.#running.add(claim.holder, -1);
  }

  startTending(): void {
    if (!this.#closed) this.#timer ??= setInterval(() => this.#tend(), RENEW_EVERY_MS).unref();
  }

  endSession({ owner, session }: SessionName): void {
    for (const claim of this.#byId.values()) {
      const { write } = claim.lease;
      if (write.owner === owner && write.session === session) this.dropKey(claim);
    }
  }

  reset(): void {
    for (const claim of this.#byId.values()) this.dropKey(claim);
  }

  report(snapshot: Snapshot): void {
    snapshot.idempotency.bytes += this.recordings.bytes;
  }

  close(): void {
    this.#closed = true;
    this.#stopTending();
  }

  /** Returns whether the claim still had its key. */
  #unlist(claim: Claim): boolean {
    const { id } = claim.lease.write;
    return this.#byId.get(id) === claim && this.#byId.delete(id);
  }

  #tend(): void {
    const claims = [...this.#byId.values(), ...this.#keyless];
    if (claims.length === 0) this.#stopTending();
    for (const claim of claims) claim.tend();
  }

  #stopTending(): void {
    clearInterval(this.#timer);
    this.#timer = undefined;
  }
}
