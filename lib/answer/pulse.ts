import type { Core } from '../registry/core.js';
import type { Records } from '../store/contract.js';

/** How often an instance that has work says that it is alive, and renews its leases. */
export const BEAT_EVERY_MS = 2000;
const PULSE_MS = 2500;
const OWNER = 'instances';

/**
 * Tells which instances are alive, by a record that each keeps from expiring. Only the store's
 * clock times it. An outage lets every pulse lapse, so a missing one is no proof of death.
 */
export class Pulse {
  /** Goes up with each round of renewals. A running record carries the round that wrote it. */
  round = 0;
  readonly #records: Records;

  constructor(private readonly core: Core) {
    this.#records = core.store.records('instances', { maxEntries: 100_000 });
  }

  beat(): void {
    const { store, instanceId, now } = this.core;
    if (!store.shared) return;
    const change = { replace: true, set: { round: this.round }, ttlMs: PULSE_MS };
    this.#records.write(OWNER, instanceId, change, now()).catch(() => {});
  }

  /** The round that an instance has reached, or undefined if it is silent. */
  async roundOf(instanceId: string): Promise<number | undefined> {
    const fields = await this.#records.read(OWNER, instanceId, this.core.now());
    return fields?.round as number | undefined;
  }
}
