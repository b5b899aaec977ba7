import { hash } from 'node:crypto';
import { LEASE_MS } from '../answer/lease.js';
import type { Caller } from '../registry/caller.js';
import type { Written } from '../store/contract.js';
import type { TurnSettings } from './options.js';

/** How long a finished turn that no client received whole can still be joined. */
export const JOINABLE_MS = 60_000;

/** A turn that runs or waits in a session. */
export interface Place {
  id: string;
  /** Turns in different tenants have nothing to do with each other. */
  scope: string;
  /** It excludes the session's turns in every tenant. */
  everywhere: boolean;
  /** The fingerprint by which the same request joins it, if any can. */
  request?: string | undefined;
}

export function excludes(one: Place, other: Place): boolean {
  return one.everywhere || other.everywhere || one.scope === other.scope;
}

/** A name in the store that reveals none of its parts. */
export function keyOf(...parts: unknown[]): string {
  return hash('sha256', JSON.stringify(parts), 'base64url');
}

/**
 * The turns of one session, in the order in which they came. It is one record, which is replaced
 * only if it is still as it was read. A place counts only while its turn's ticket is running, so
 * one that a crash has left behind holds nobody up.
 */
export class Line {
  readonly key: string;

  constructor(
    private readonly settings: TurnSettings,
    private readonly caller: Caller,
  ) {
    this.key = keyOf('line', settings.name, caller.owner, caller.session);
  }

  async read(): Promise<Place[]> {
    const { records, core } = this.settings;
    const fields = await records.read(this.caller.owner, this.key, core.now());
    return fields ? (JSON.parse(fields.places as string) as Place[]) : [];
  }

  async replace(read: Place[], next: Place[], pinned: boolean): Promise<Written['outcome']> {
    const { records, core } = this.settings;
    const { owner } = this.caller;
    const unchanged = { field: 'places', is: JSON.stringify(read) };
    if (next.length === 0) {
      return (await records.delete(owner, this.key, core.now(), unchanged)) ? 'written' : 'unmet';
    }
    const when = read.length === 0 ? ('absent' as const) : unchanged;
    const set = { places: JSON.stringify(next) };
    const change = { when, replace: true, set, ttlMs: LEASE_MS, pinned };
    return (await records.write(owner, this.key, change, core.now())).outcome;
  }

  async leave({ id }: Place, pinned: boolean): Promise<void> {
    for (;;) {
      const places = await this.read();
      const others = places.filter((place) => place.id !== id);
      if (others.length === places.length) return;
      if ((await this.replace(places, others, pinned)) !== 'unmet') return;
    }
  }

  /** Keeps the line from expiring, and gives a running turn back a place that the store has lost. */
  async renew(place: Place, pinned: boolean): Promise<void> {
    const places = await this.read();
    const listed = places.some(({ id }) => id === place.id);
    await this.replace(places, listed ? places : [place, ...places], pinned);
  }

  /** Names the record that leads this request to a finished turn whose answer nobody received. */
  missedKey({ scope, request }: Place): string {
    return keyOf('missed', this.key, scope, request);
  }

  async markMissed(place: Place): Promise<void> {
    const { records, core } = this.settings;
    const { owner, session, tenant } = this.caller;
    const change = { replace: true, set: { id: place.id }, ttlMs: JOINABLE_MS, session, tenant };
    await records.write(owner, this.missedKey(place), change, core.now());
  }

  /** The id of the turn that this request has missed. */
  async missed(place: Place): Promise<string | undefined> {
    const { records, core } = this.settings;
    const fields = await records.read(this.caller.owner, this.missedKey(place), core.now());
    return fields?.id as string | undefined;
  }
}
