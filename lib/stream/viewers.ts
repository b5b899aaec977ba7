import type { Part } from '../registry/core.js';
import type { Pump } from './pump.js';

/** The viewers that this process serves, by the id of their stream. */
export class Viewers implements Part {
  readonly #pumps = new Map<string | undefined, Set<Pump>>();

  count(id: string | undefined): number {
    return this.#pumps.get(id)?.size ?? 0;
  }

  /** Counts the viewer until its pump is done. */
  async hold(id: string | undefined, pump: Pump): Promise<void> {
    const pumps = this.#pumps.get(id) ?? new Set();
    this.#pumps.set(id, pumps.add(pump));
    await pump.done;
    if (pumps.delete(pump) && pumps.size === 0) this.#pumps.delete(id);
  }

  /** Each viewer resumes on another instance. */
  drain(): void {
    for (const pumps of this.#pumps.values()) for (const pump of pumps) pump.stop();
  }
}
