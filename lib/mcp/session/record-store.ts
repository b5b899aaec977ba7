import { andThen, type Awaitable } from '../../awaitable.js';
import type { Change, Fields, Records, Usage, Written } from '../../store/contract.js';
import type { McpSettings } from '../options.js';
import type { Edit, SessionFields } from './record.js';

/** How often a held session is checked in the way that a request would check it. */
export const REVIEW_MS = 60_000;

/** `absent`: it was pushed out or lost. While the store is down, a record counts as `present`. */
export type RecordState = 'present' | 'absent' | 'deleted' | 'ended';

/** A session's record, and this instance's copy of it. */
export interface Recorded {
  readonly id: string;
  readonly owner: string;
  fields: SessionFields;
  /** Edits on their way to the store, whose answers may lack one another. */
  saving: number;
  /** The store missed an edit. */
  unsaved: boolean;
}

/** The sessions' share of the store. With resurrection off, it keeps nothing. */
export class SessionRecords {
  readonly #settings: McpSettings;
  readonly #records: Records | undefined;
  /** The app sessions that have lately ended, for an instance that missed the news. */
  readonly #endings: Records | undefined;
  /** Long enough for every instance to have reviewed its copy of a session, or dropped it. */
  readonly #endingTtlMs: number;

  constructor(settings: McpSettings) {
    const { core, name, resurrects, maxResurrectableSessions: maxEntries } = settings;
    this.#settings = settings;
    this.#endingTtlMs = Math.max(settings.idleTtlMs, 2 * REVIEW_MS);
    if (!resurrects) return;
    const limits = { maxEntries, principalsFirst: true };
    this.#records = core.store.records(name, limits);
    if (core.store.shared) this.#endings = core.store.records(`${name}-ended`, limits);
  }

  /** Finds a record, and restarts its `resurrectTtlMs`. */
  find(
    owner: string,
    id: string,
    mount: string,
  ): Awaitable<SessionFields | 'gone' | 'unavailable'> {
    const change = { when: { field: 'mount', is: mount }, ttlMs: this.#settings.resurrectTtlMs };
    return andThen(this.#write({ owner, id }, change), (written) => {
      if (written === 'unavailable') return written;
      return written.outcome === 'written' ? (written.fields as SessionFields) : 'gone';
    });
  }

  create(session: Recorded): Awaitable<'stored' | 'full' | 'unavailable'> {
    const { fields } = session;
    const ttlMs = this.#ttlOf(fields);
    const change = { when: 'absent', set: fields, session: fields.session, ttlMs } as const;
    return andThen(this.#write(session, change), (written) => {
      if (written === 'unavailable') return written;
      return written.outcome === 'full' ? 'full' : 'stored';
    });
  }

  /** Restarts the record's clock, and takes in what other instances have changed. */
  refresh(session: Recorded): Awaitable<RecordState> {
    const { unsaved, fields } = session;
    session.unsaved = false;
    const edit = unsaved ? { replace: true, set: fields, add: { revision: 1 } } : undefined;
    return andThen(this.#update(session, edit), (written) => {
      if (written === 'unavailable') session.unsaved ||= unsaved;
      else if (written.outcome === 'unmet') return this.#stateOf(session, written.fields);
      else if (written.outcome === 'written') adopt(session, written.fields);
      return 'present';
    });
  }

  /** Looks for an ending on another instance, and leaves the record's clock alone. */
  peek(session: Recorded): Awaitable<RecordState> {
    if (!this.#endings) return 'present';
    return andThen(
      this.#records!.read(session.owner, session.id, this.#settings.core.now()),
      (fields) => this.#stateOf(session, fields),
      () => 'present',
    );
  }

  /** Edits this instance's copy at once, then the store's. Resolves to the stored fields. */
  async edit(session: Recorded, { set, remove = [], add = {} }: Edit): Promise<Fields | undefined> {
    const fields: Record<string, Fields[string]> = { ...session.fields, ...set };
    for (const name of remove) delete fields[name];
    for (const name in add) fields[name] = Number(fields[name] ?? 0) + add[name]!;
    session.fields = fields as SessionFields;

    session.saving += 1;
    const written = await this.#update(session, { set, remove, add: { ...add, revision: 1 } });
    session.saving -= 1;
    if (written === 'unavailable') session.unsaved = true;
    if (written === 'unavailable' || written.outcome !== 'written') return undefined;
    adopt(session, written.fields);
    return written.fields;
  }

  /** False if the store did not answer. */
  delete(session: Recorded): Awaitable<boolean> {
    const { core } = this.#settings;
    if (!core.store.shared) {
      const deleted = this.#records?.delete(session.owner, session.id, core.now());
      return andThen(
        deleted,
        () => true,
        () => false,
      );
    }
    // An instance that missed the news would take a missing record for a lost one, and restore it.
    const change = { replace: true, set: { deleted: 1 }, ttlMs: this.#endingTtlMs };
    return andThen(this.#write(session, change), (written) => written !== 'unavailable');
  }

  /** Notes that an app session's records were dropped on purpose. Never rejects. */
  async noteEnding(owner: string, appSession: string): Promise<void> {
    const change = { set: { ended: 1 }, ttlMs: this.#endingTtlMs };
    if (this.#endings) await this.#write({ owner, id: appSession }, change, this.#endings);
  }

  async usage(): Promise<Usage> {
    return (await this.#records?.usage(this.#settings.core.now())) ?? { entries: 0, bytes: 0 };
  }

  #stateOf({ owner, fields }: Recorded, stored: Fields | undefined): Awaitable<RecordState> {
    if (stored) return stored.deleted ? 'deleted' : 'present';
    if (fields.session === undefined) return 'absent';
    return andThen<Fields | undefined, RecordState>(
      this.#endings?.read(owner, fields.session, this.#settings.core.now()),
      (ending) => (ending ? 'ended' : 'absent'),
      () => 'present',
    );
  }

  #update(session: Recorded, edit: Partial<Change> | undefined) {
    const { fields } = session;
    const when = { field: 'mount', is: fields.mount };
    return this.#write(session, { when, ttlMs: this.#ttlOf(fields), ...edit });
  }

  #ttlOf({ until }: SessionFields): number {
    const { core, resurrectTtlMs } = this.#settings;
    return until === undefined ? resurrectTtlMs : Math.max(1, Math.ceil(until - core.now()));
  }

  #write(
    { owner, id }: Pick<Recorded, 'owner' | 'id'>,
    change: Change,
    share = this.#records,
  ): Awaitable<Written | 'unavailable'> {
    if (!share) return { outcome: 'full' };
    return andThen<Written, Written | 'unavailable'>(
      share.write(owner, id, change, this.#settings.core.now()),
      (written) => written,
      () => 'unavailable',
    );
  }
}

export function adopt(session: Recorded, fields: Fields): void {
  const newer = Number(fields.revision ?? 0) > (session.fields.revision ?? 0);
  if (newer && session.saving === 0 && !session.unsaved) session.fields = fields as SessionFields;
}
