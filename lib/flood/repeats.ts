import { fingerprint } from '../answer/fingerprint.js';
import { budgetOwnerOf, type Caller } from '../registry/caller.js';
import { digestOf } from '../registry/identity.js';
import type { Change, Records, Written } from '../store/contract.js';
import type { FloodSettings } from './options.js';

const LIMITS = { maxEntries: 50_000, maxBytes: 50_000 * 1536 };
/** Longer than a model takes to think between two calls. */
const FORGET_AFTER_MS = 10 * 60_000;
/** Each lost race is another call of the same agent, so it was not making one call in a row. */
const MAX_ATTEMPTS = 4;

/** Counts each agent's identical calls in a row. Only a hash of the latest is kept. */
export class Repeats {
  readonly #records: Records;

  constructor(private readonly settings: FloodSettings) {
    this.#records = settings.core.store.records('repeats', LIMITS);
  }

  /**
   * How many times in a row the agent has now made this call. One that cannot be compared, given as
   * undefined, is like no other. With the store down, none is a repeat.
   */
  async count(caller: Caller, key: string | undefined, call: unknown): Promise<number> {
    const hash = hashOf(call);
    try {
      if (hash !== undefined) return await this.#add(caller, key, hash);
      await this.clear(caller, key);
    } catch {
      // The budget still bounds the agent.
    }
    return 1;
  }

  /** Takes back the count of a call that did not run. Never rejects. */
  async uncount(caller: Caller, key: string | undefined, call: unknown): Promise<void> {
    const hash = hashOf(call);
    if (hash === undefined) return;
    const change = { when: { field: 'hash', is: hash }, add: { count: -1 } };
    await this.#write(caller, key, change).catch(() => {});
  }

  async clear(caller: Caller, key: string | undefined): Promise<void> {
    const { core } = this.settings;
    await this.#records.delete(budgetOwnerOf(caller), this.#keyOf(caller, key), core.now());
  }

  async #add(caller: Caller, key: string | undefined, hash: string): Promise<number> {
    const write = (change: Partial<Change>) => this.#write(caller, key, change);
    for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt += 1) {
      const again = await write({ when: { field: 'hash', is: hash }, add: { count: 1 } });
      if (again.outcome !== 'unmet')
        return again.outcome === 'written' ? Number(again.fields.count) : 1;
      const when = again.fields ? { field: 'hash', is: String(again.fields.hash) } : 'absent';
      if ((await write({ when, set: { hash, count: 1 } })).outcome !== 'unmet') break;
    }
    return 1;
  }

  #write(caller: Caller, key: string | undefined, change: Partial<Change>): Promise<Written> {
    const { session, tenant } = caller;
    return this.#records.write(
      budgetOwnerOf(caller),
      this.#keyOf(caller, key),
      { ...change, ttlMs: FORGET_AFTER_MS, session, tenant },
      this.settings.core.now(),
    );
  }

  #keyOf({ owner, tenant, session, agent }: Caller, key: string | undefined): string {
    return digestOf(JSON.stringify([this.settings.id, owner, tenant, key ?? [session, agent]]));
  }
}

function hashOf(call: unknown): string | undefined {
  return call === undefined ? undefined : fingerprint('', call);
}
