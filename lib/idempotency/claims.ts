import type { Core, Part, Snapshot } from '../registry/core.js';
import { Claim, type ClaimKeeper } from './claim.js';
import { type Lease, RENEW_EVERY_MS } from './lease.js';
import { OpenRecordings } from './recording.js';
import type { Rules } from './write.js';

/** The claims that run in this process, and the one timer that tends them all. */
export class Claims implements ClaimKeeper, Part {
  readonly recordings = new OpenRecordings();
  readonly #byId = new Map<string, Claim>();
  /** Their keys are gone, but duplicates that were waiting already still get their answers. */
  readonly #keyless = new Set<Claim>();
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

  open(lease: Lease, rules: Rules): Claim {
    const claim = new Claim(this, lease, rules);
    const superseded = this.#byId.get(lease.write.id);
    if (superseded) this.dropKey(superseded);
    this.#byId.set(lease.write.id, claim);
    if (this.core.store.shared) this.startTending();
    return claim;
  }

  dropKey(claim: Claim): void {
    if (this.#byId.get(claim.lease.write.id) !== claim) return;
    this.forget(claim);
    this.#keyless.add(claim);
    void claim.lease.surrender();
  }

  forget(claim: Claim): void {
    const { id } = claim.lease.write;
    if (this.#byId.get(id) === claim) this.#byId.delete(id);
    else this.#keyless.delete(claim);
  }

  startTending(): void {
    if (!this.#closed) this.#timer ??= setInterval(() => this.#tend(), RENEW_EVERY_MS).unref();
  }

  endSession(owner: string, session: string): void {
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
