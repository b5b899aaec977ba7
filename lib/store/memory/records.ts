import type {
  Change,
  FieldIs,
  Fields,
  Listed,
  Records,
  ShareLimits,
  Usage,
  Written,
} from '../contract.js';
import { keyWithin, reaches } from '../owner.js';
import { scaleOf } from '../sizes.js';
import { Entry } from './holding.js';
import { pack, type Packed, unpack } from './packed.js';
import { Share } from './share.js';
import { bytesOfText } from './text.js';

/** What a record and each of its fields cost on the heap, apart from their text. */
const BYTES_PER_RECORD = 720;
const BYTES_PER_FIELD = 32;
const BYTES_PER_BUFFER = 64;
/** A record's cost allows this much for the names of its owner, session and tenant. */
const USUAL_ID_BYTES = 160;
/** A field name up to this length is a literal that all records share, or fits a field's cost. */
const USUAL_NAME_LENGTH = 16;

class StoredRecord extends Entry {
  constructor(
    key: string,
    expiresAt: number,
    private readonly packed: Packed,
    readonly bytes: number,
    readonly weight: number,
    readonly pinned: boolean,
    readonly sessionKey: string | undefined,
    readonly tenant: string | undefined,
  ) {
    super(key, expiresAt);
  }

  get fields(): Fields {
    return unpack(this.packed);
  }

  get lastResort(): boolean {
    return false;
  }
}

export class MemoryRecords implements Records {
  readonly #share: Share<StoredRecord>;
  readonly #weigh: (bytes: number) => number;
  /** Each session's records by key, earliest created first. */
  readonly #sessions = new Map<string, Map<string, StoredRecord>>();

  constructor(limits: ShareLimits) {
    const { limit, weigh } = scaleOf(limits);
    this.#weigh = weigh;
    this.#share = new Share({
      limit,
      principalsFirst: limits.principalsFirst,
      onRemove: (record) => this.#leaveSession(record),
    });
  }

  async read(owner: string, key: string, now: number): Promise<Fields | undefined> {
    return this.#find(owner, key, now)?.fields;
  }

  async write(owner: string, key: string, change: Change, now: number): Promise<Written> {
    const current = this.#find(owner, key, now);
    const before = current?.fields;
    if (!holds(change.when, before)) return { outcome: 'unmet', fields: before };

    const fields = apply(change, before);
    const sessionKey = current ? current.sessionKey : sessionKeyOf(owner, change.session);
    const { tenant } = current ?? change;
    const idBytes = bytesOfText(owner) + bytesOfText(sessionKey) + bytesOfText(tenant);
    const bytes = bytesOf(key, fields) + Math.max(0, idBytes - USUAL_ID_BYTES);
    const weight = this.#weigh(bytes);
    if (!this.#share.canHold(owner, weight, current, now)) return { outcome: 'full' };

    const { ttlMs, pinned = false, maxPerSession } = change;
    const record = new StoredRecord(
      key,
      now + ttlMs,
      pack(fields),
      bytes,
      weight,
      pinned,
      sessionKey,
      tenant,
    );
    // First, so that the room which the session gives up spares another owner's record.
    if (sessionKey !== undefined && maxPerSession !== undefined)
      this.#trim(sessionKey, key, maxPerSession, now);
    if (current) this.#share.replace(current, record, now);
    else this.#share.add(owner, record, now);
    if (sessionKey !== undefined) this.#joinSession(sessionKey, record);
    return { outcome: 'written', fields };
  }

  async delete(owner: string, key: string, now: number, when?: FieldIs): Promise<boolean> {
    const record = this.#find(owner, key, now);
    if (!record || !holds(when, record.fields)) return false;
    this.#share.remove(record);
    return true;
  }

  async list(owner: string | undefined, limit: number, now: number): Promise<Listed[]> {
    const listed: Listed[] = [];
    const share = this.#share;
    for (const holding of owner === undefined ? share.holdings() : [share.holdingOf(owner) ?? []]) {
      for (const { holding: held, key, fields, expiresAt } of holding) {
        if (listed.length >= limit) return listed;
        if (expiresAt > now) listed.push({ owner: held.owner, key, fields });
      }
    }
    return listed;
  }

  async usage(now: number): Promise<Usage> {
    this.#share.reclaimAll(now);
    let bytes = 0;
    for (const holding of this.#share.holdings()) {
      for (const record of holding) bytes += record.bytes;
    }
    return { entries: this.#share.size, bytes };
  }

  dropSession(owner: string, session: string | undefined, tenant: string | undefined): void {
    const members =
      session === undefined
        ? this.#share.holdingOf(owner)
        : this.#sessions.get(sessionKeyOf(owner, session)!)?.values();
    for (const record of members ?? []) {
      if (reaches(tenant, record.tenant)) this.#share.remove(record);
    }
  }

  clear(): void {
    this.#share.reclaimAll(Infinity);
  }

  #find(owner: string, key: string, now: number): StoredRecord | undefined {
    return this.#share.unexpired(this.#share.holdingOf(owner)?.find(key), now);
  }

  /** Makes room in a session for the record named `key`. */
  #trim(sessionKey: string, key: string, maxMembers: number, now: number): void {
    const members = this.#sessions.get(sessionKey);
    if (!members) return;
    const room = members.has(key) ? maxMembers : maxMembers - 1;
    // An expired member must not cost a live one its place.
    while (members.size > room && this.#share.reclaimOne(now));
    for (const member of members.values()) {
      if (members.size <= room) return;
      if (!member.pinned && member.key !== key) this.#share.remove(member);
    }
  }

  #joinSession(sessionKey: string, record: StoredRecord): void {
    let members = this.#sessions.get(sessionKey);
    if (!members) this.#sessions.set(sessionKey, (members = new Map()));
    members.set(record.key, record);
  }

  #leaveSession({ sessionKey, key }: StoredRecord): void {
    if (sessionKey === undefined) return;
    const members = this.#sessions.get(sessionKey);
    members?.delete(key);
    if (members?.size === 0) this.#sessions.delete(sessionKey);
  }
}

function sessionKeyOf(owner: string, session: string | undefined): string | undefined {
  return session === undefined ? undefined : keyWithin(owner, session);
}

function holds(when: Change['when'], fields: Fields | undefined): boolean {
  if (when === undefined) return true;
  if (when === 'absent') return fields === undefined;
  return fields !== undefined && (when === 'present' || fields[when.field] === when.is);
}

function apply({ replace, remove, set, add }: Change, current: Fields | undefined): Fields {
  const base = replace ? undefined : current;
  if (!base && !add) return set ?? {};
  if (base && !remove && !set && !add) return base;

  const kept = remove?.length && base ? without(base, remove) : base;
  const fields: Record<string, Fields[string]> = { ...kept, ...set };
  for (const name in add) fields[name] = Number(fields[name] ?? 0) + add[name]!;
  return fields;
}

function without(fields: Fields, names: readonly string[]): Fields {
  return Object.fromEntries(Object.entries(fields).filter(([name]) => !names.includes(name)));
}

function bytesOf(key: string, fields: Fields): number {
  let bytes = BYTES_PER_RECORD + bytesOfText(key);
  for (const name in fields) {
    const value = fields[name]!;
    bytes += BYTES_PER_FIELD + (name.length > USUAL_NAME_LENGTH ? bytesOfText(name) : 0);
    if (typeof value === 'string') bytes += bytesOfText(value);
    else if (typeof value !== 'number') bytes += BYTES_PER_BUFFER + value.length;
  }
  return bytes;
}
