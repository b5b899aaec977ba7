import { randomBytes } from 'node:crypto';
import { Refusal, storeUnavailable } from '../../refusal.js';
import type { Dropped } from '../../registry/core.js';
import type { Change, Fields, Records, Usage, Written } from '../../store/contract.js';
import { type RouterName, TAG_LENGTH } from '../instances.js';
import type { McpSettings } from '../options.js';
import type { PairingFields } from '../pairing/access.js';
import { SESSION_NOT_FOUND } from '../refusals.js';
import type { Visit } from '../visit.js';

/** How often a held session is checked in the way that a request would check it. */
export const REVIEW_MS = 60_000;
/** What a record may take on average, which is about what a coding harness's does. */
const BYTES_PER_RECORD = 1280;
/** A store in this process gives each 50,000 records this much, which holds over 10,000. */
const PRIVATE_BYTES = 16 * 2 ** 20;
const MIN_RECORD_BYTES = 2 ** 20;
const MAX_ENDING_BYTES = 8 * 2 ** 20;
/** The ending of all of an owner's sessions is kept under a key that no session can have. */
const ALL_SESSIONS = '';
const MAX_TAGS = 1000;
const TAG_TTL_MS = 30 * 24 * 3_600_000;

/** All that it takes to rebuild a session, as it is stored. It never holds a token. */
export type SessionFields = Fields &
  PairingFields & {
    readonly mount: string;
    /** The tenant, named or guessed, that it was opened in. Without this field, any may use it. */
    readonly scope?: string;
    /** The parameters of `initialize`, as JSON. */
    readonly hello: string;
    readonly version?: string;
    /** The app's own session and tenant that it was opened under, which `endSession` finds it by. */
    readonly session?: string;
    readonly tenant?: string;
    readonly level?: string;
    /** Set if the handshake came from the cache, until a server is first built. */
    readonly unbuilt?: 1;
    /** A random name for the latest GET; and once that has closed, the name and its last event id. */
    readonly listener?: string;
    readonly heard?: string;
    /** Counts the stored edits, so that an instance can tell newer fields from older. */
    readonly revision?: number;
  };

export type Edit = Pick<Change, 'set' | 'remove' | 'add'>;

/** `absent`: it was pushed out or lost. While the store is down, a record counts as `present`. */
export type RecordState = 'present' | 'absent' | 'deleted' | 'ended' | 'forgotten';

/**
 * One router's records. They are in the share that its tag names, which has the router's cap. With
 * resurrection off, nothing is stored.
 *
 * Instances can learn different tags for one router, if it has several paths or a parameter that a
 * parent router hides. So an id ends with its tag, and the store lists the tags that are in use.
 */
export class SessionRecords {
  /** The app sessions that have lately ended, for an instance that missed the news. */
  readonly endings: Records | undefined;
  /** Long enough for every instance to have reviewed its copy of a session, or dropped it. */
  readonly endingTtlMs: number;
  readonly #tags: Records | undefined;
  readonly #shares = new Map<string, Records>();
  #listedAt = -Infinity;

  constructor(readonly settings: McpSettings) {
    const { core, name, resurrects, idleTtlMs } = settings;
    this.endingTtlMs = Math.max(idleTtlMs, 2 * REVIEW_MS);
    if (!resurrects) return;
    if (name === undefined) this.#tags = core.store.records('mcp-tags', { maxEntries: MAX_TAGS });
    const limits = { maxBytes: MAX_ENDING_BYTES, principalsFirst: true };
    if (core.store.shared) this.endings = core.store.records('mcp-ended', limits);
  }

  /** The record of a new session, which has yet to be stored. */
  draft({ tag, caller }: Visit, fields: SessionFields): SessionRecord {
    const id = randomBytes(18).toString('base64url') + tag;
    const share = this.settings.resurrects ? this.#open(tag) : undefined;
    return new SessionRecord(this, share, caller.owner, id, fields);
  }

  /** Reads a session that this instance does not hold, and restarts its `resurrectTtlMs`. */
  async find(visit: Visit, owner: string, id: string): Promise<SessionRecord | Refusal> {
    const { core, resurrects, resurrectTtlMs: ttlMs } = this.settings;
    if (!resurrects) return SESSION_NOT_FOUND;
    try {
      const share = await this.#shareOf(id, visit.tag);
      const { mount } = visit;
      const adopting = core.store.upgrade?.adoptMcpSession(
        { id, mount },
        { records: share, owner, key: id },
      );
      if (adopting && !(await adopting)) return storeUnavailable();
      const when = { field: 'mount', is: mount };
      const written = await share.write(owner, id, { when, ttlMs }, core.now());
      if (written.outcome !== 'written') return SESSION_NOT_FOUND;
      return new SessionRecord(this, share, owner, id, written.fields as SessionFields);
    } catch {
      return storeUnavailable();
    }
  }

  /** Says that this tag is in use, at most once a minute. Never rejects. */
  async list(tag: string): Promise<void> {
    const { core, maxResurrectableSessions: maxEntries, resurrectTtlMs } = this.settings;
    if (core.now() - this.#listedAt < REVIEW_MS) return;
    const change = { set: { maxEntries }, ttlMs: resurrectTtlMs + TAG_TTL_MS };
    const written = await this.#tags?.write('mcp', tag, change, core.now()).catch(() => undefined);
    if (written) this.#listedAt = core.now();
  }

  /**
   * `forget` and `endSession` list an owner's sessions for `onSessionEnd`, and other instances list
   * a record only once it is in the store's ledger, which `usage` brings up to date. Never rejects.
   */
  async makeListable(share: Records): Promise<void> {
    const { core, onSessionEnd } = this.settings;
    if (!onSessionEnd || !core.store.shared) return;
    await Promise.allSettled([share.usage(core.now()), this.#tags?.usage(core.now())]);
  }

  /** Notes that records were dropped on purpose. Never rejects. */
  async noteEnding({ owner, session = ALL_SESSIONS, tenant }: Dropped): Promise<void> {
    const change = { set: { [endingField(tenant)]: 1 }, ttlMs: this.endingTtlMs };
    await this.endings?.write(owner, session, change, this.settings.core.now()).catch(() => {});
  }

  /** The router's stored sessions, of one owner or of all. Too slow for a request path. */
  async sessionsOf(owner: string | undefined, { tag, alone }: RouterName) {
    const { core, resurrects, maxResurrectableSessions: limit } = this.settings;
    if (!resurrects) return [];
    if (tag !== undefined) this.#open(tag);
    // A router that has served no request yet can still know its tags, if no other has any.
    for (const { key, fields } of (alone &&
      (await this.#tags?.list('mcp', MAX_TAGS, core.now()))) ||
      []) {
      this.#open(key, Number(fields.maxEntries));
    }
    const shares = [...this.#shares.values()];
    const listed = await Promise.all(shares.map((share) => share.list(owner, limit, core.now())));
    const stored = listed.flat().filter(({ fields }) => !fields.deleted);
    return stored.map(({ key: id, ...rest }) => ({
      id,
      ...rest,
      fields: rest.fields as SessionFields,
    }));
  }

  async usage(tag: string | undefined): Promise<Usage> {
    const { core, resurrects } = this.settings;
    if (!resurrects || tag === undefined) return { entries: 0, bytes: 0 };
    return this.#open(tag).usage(core.now());
  }

  /** A client can make up a tag, so only one that is listed opens a share. */
  async #shareOf(id: string, ownTag: string): Promise<Records> {
    const tag = id.slice(-TAG_LENGTH);
    if (tag === ownTag || this.#shares.has(tag)) return this.#open(tag);
    const listed = await this.#tags?.read('mcp', tag, this.settings.core.now());
    return listed ? this.#open(tag, Number(listed.maxEntries)) : this.#open(ownTag);
  }

  #open(tag: string, maxEntries = this.settings.maxResurrectableSessions): Records {
    const { shared } = this.settings.core.store;
    const allowed = shared ? Infinity : PRIVATE_BYTES * Math.max(1, maxEntries / 50_000);
    const maxBytes = Math.max(Math.min(maxEntries * BYTES_PER_RECORD, allowed), MIN_RECORD_BYTES);
    const limits = { maxEntries, maxBytes, principalsFirst: true };
    const share = this.settings.core.store.records(`mcp-${tag}`, limits);
    this.#shares.set(tag, share);
    return share;
  }
}

/** A session's record, and this instance's copy of it. No method rejects. */
export class SessionRecord {
  /** Edits on their way to the store, whose answers may lack one another. */
  #saving = 0;
  /** The store missed an edit. */
  #unsaved = false;

  constructor(
    private readonly records: SessionRecords,
    private readonly share: Records | undefined,
    readonly owner: string,
    readonly id: string,
    public fields: SessionFields,
  ) {}

  get bytes(): number {
    return JSON.stringify(this.fields).length;
  }

  async create(tag: string): Promise<'stored' | 'full' | 'unavailable'> {
    const { session, tenant } = this.fields;
    const ttlMs = this.#ttlMs();
    const change = { when: 'absent', set: this.fields, session, tenant, ttlMs } as const;
    const [written] = await Promise.all([this.#write(change), this.records.list(tag)]);
    if (!written) return 'unavailable';
    if (written.outcome === 'full') return 'full';
    await this.records.makeListable(this.share!);
    return 'stored';
  }

  /** Restarts the record's clock, and takes in what other instances have changed. */
  async refresh(): Promise<RecordState> {
    const unsaved = this.#unsaved;
    this.#unsaved = false;
    const edit = unsaved ? { replace: true, set: this.fields, add: { revision: 1 } } : undefined;
    const written = await this.#update(edit);
    if (!written) this.#unsaved ||= unsaved;
    else if (written.outcome === 'unmet') return this.#stateOf(written.fields);
    else if (written.outcome === 'written') this.adopt(written.fields);
    return 'present';
  }

  /** Like `refresh`, but leaves the record's clock alone. */
  async peek(): Promise<RecordState> {
    if (!this.records.endings) return 'present';
    try {
      const stored = await this.share!.read(this.owner, this.id, this.#now());
      if (stored) this.adopt(stored);
      return await this.#stateOf(stored);
    } catch {
      return 'present';
    }
  }

  /** Edits this instance's copy at once, then the store's. Resolves to the stored fields. */
  async edit({ set, remove = [], add = {} }: Edit): Promise<Fields | undefined> {
    const fields: Record<string, Fields[string]> = { ...this.fields, ...set };
    for (const name of remove) delete fields[name];
    for (const name in add) fields[name] = Number(fields[name] ?? 0) + add[name]!;
    this.fields = fields as SessionFields;

    this.#saving += 1;
    const written = await this.#update({ set, remove, add: { ...add, revision: 1 } });
    this.#saving -= 1;
    if (!written) this.#unsaved = true;
    if (written?.outcome !== 'written') return undefined;
    this.adopt(written.fields);
    return written.fields;
  }

  adopt(fields: Fields): void {
    const newer = Number(fields.revision ?? 0) > (this.fields.revision ?? 0);
    if (newer && this.#saving === 0 && !this.#unsaved) this.fields = fields as SessionFields;
  }

  /** False if the store did not answer. */
  async delete(): Promise<boolean> {
    const { endings, endingTtlMs: ttlMs } = this.records;
    if (!endings) {
      await this.share?.delete(this.owner, this.id, this.#now());
      return true;
    }
    // An instance that missed the news would take a missing record for a lost one, and restore it.
    return (await this.#write({ replace: true, set: { deleted: 1 }, ttlMs })) !== undefined;
  }

  async #stateOf(stored: Fields | undefined): Promise<RecordState> {
    const { session, tenant } = this.fields;
    if (stored) return stored.deleted ? 'deleted' : 'present';
    const noted = async (key: string | undefined) => {
      if (key === undefined) return false;
      const ending = await this.records.endings?.read(this.owner, key, this.#now());
      return tenant === undefined ? ending : (ending?.all ?? ending?.[endingField(tenant)]);
    };
    try {
      if (await noted(session)) return 'ended';
      return (await noted(ALL_SESSIONS)) ? 'forgotten' : 'absent';
    } catch {
      return 'present';
    }
  }

  #update(edit: Partial<Change> | undefined): Promise<Written | undefined> {
    const when = { field: 'mount', is: this.fields.mount };
    return this.#write({ when, ttlMs: this.#ttlMs(), ...edit });
  }

  /** Undefined if the store did not answer. */
  #write(change: Change): Promise<Written | undefined> {
    if (!this.share) return Promise.resolve({ outcome: 'full' });
    return this.share.write(this.owner, this.id, change, this.#now()).catch(() => undefined);
  }

  #ttlMs(): number {
    const { until } = this.fields;
    if (until === undefined) return this.records.settings.resurrectTtlMs;
    return Math.max(1, Math.ceil(until - this.#now()));
  }

  #now(): number {
    return this.records.settings.core.now();
  }
}

function endingField(tenant: string | undefined): string {
  return tenant === undefined ? 'all' : `tenant:${tenant}`;
}
