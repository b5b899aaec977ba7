import { randomUUID } from 'node:crypto';
import { within } from '../awaitable.js';
import type { Core, Part } from '../registry/core.js';
import type { Pump } from './pump.js';

/** What a viewer takes on the heap beside its headers, as measured. */
const BYTES_PER_VIEWER = 11 * 1024;
const LAST_EVENTS_MS = 1000;

/** The viewers that this process serves, by the id of their stream. */
export class Viewers implements Part {
  readonly #pumps = new Map<string | undefined, Set<Pump>>();

  /** Stands for the id of a stream that has none, and so has its viewers to itself. */
  readonly #unnamed = randomUUID();

  constructor(private readonly core: Core) {}

  count(id: string | undefined): number {
    return this.#pumps.get(id)?.size ?? 0;
  }

  /** Counts the viewer until its pump is done. */
  async hold(id: string | undefined, pump: Pump, headerBytes: number): Promise<void> {
    const pumps = this.#pumps.get(id) ?? new Set();
    this.#pumps.set(id, pumps.add(pump));
    const stream = { hangUp: () => pump.stop() };
    const bytes = BYTES_PER_VIEWER + headerBytes;
    // The app has let this viewer in, so a stream ranks with the principals.
    this.core.running.addStream(stream, `stream:${id ?? this.#unnamed}`, bytes, {
      losesLast: true,
    });
    await pump.done;
    this.core.running.removeStream(stream);
    if (pumps.delete(pump) && pumps.size === 0) this.#pumps.delete(id);
  }

  /** With no other instance to resume on, viewers may stay and watch the running work finish. */
  get leaving(): boolean {
    return this.core.store.shared ? this.core.draining : this.core.closed;
  }

  async drain(): Promise<void> {
    if (this.leaving) await this.close();
  }

  /** Lets each viewer go once it has had what was sent. */
  async close(): Promise<void> {
    const pumps = [...this.#pumps.values()].flatMap((each) => [...each]);
    await within(LAST_EVENTS_MS, Promise.all(pumps.map((pump) => pump.caughtUp())));
    for (const pump of pumps) pump.stop();
  }
}
