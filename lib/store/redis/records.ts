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
import {
  decodeRecord,
  encodeRecord,
  headOf,
  lineOf,
  nameOf,
  newVersion,
  parseOrigin,
  quoted,
  wholeTtl,
} from './encoding.js';
import { type Items, type Removed, sessionIndex } from './items.js';
import type { Ledger } from './ledger.js';
import type { Link } from './link.js';

/** What a record costs in Redis with its entry in the ledger, apart from its text. */
const BYTES_PER_RECORD = 1000;
/** More than any record's length, for a share that counts entries. */
const ANY_LENGTH = 2 ** 40;

/** A bare stamp says that the record was written just as it was sent. */
type WriteReply = number | [status: Buffer, detail?: Buffer, stamp?: number];

export class RedisRecords implements Records {
  readonly #prefix: string;
  readonly #ledger: Ledger;

  constructor(
    private readonly link: Link,
    private readonly items: Items,
    name: string,
    private readonly limits: ShareLimits,
  ) {
    this.#prefix = `${encodeURIComponent(name)}:record`;
    this.#ledger = items.ledgerOf(this.#prefix);
    this.#ledger.limits = limits;
  }

  async read(owner: string, key: string): Promise<Fields | undefined> {
    const names = [`${this.#prefix}:${nameOf(owner, key)}`];
    const found = await this.link.run<[Buffer] | 0>(this.link.shardOf(owner), 'read', names);
    return Array.isArray(found) ? decodeRecord(found[0]) : undefined;
  }

  async write(owner: string, key: string, change: Change): Promise<Written> {
    const written = await this.#write(owner, key, change);
    if (written.outcome !== 'full') return written;
    // The figures that it was refused by may be out of date.
    await this.#ledger.settle();
    return this.#write(owner, key, change);
  }

  async delete(owner: string, key: string, _now: number, when?: FieldIs): Promise<boolean> {
    const id = nameOf(owner, key);
    const shard = this.link.shardOf(owner);
    const names = [`${this.#prefix}:${id}`];
    const reply = await this.link.run<Removed>(shard, 'delete', names, [conditionOf(when)]);
    if (!Array.isArray(reply)) return false;
    this.#ledger.note({ id, stamp: Number(reply[0]) });
    this.items.unlist(this.#prefix, id, reply[1]);
    return true;
  }

  async list(owner: string | undefined, limit: number): Promise<Listed[]> {
    const listed = new Map<string, Listed>();
    for await (const ids of this.#ledger.ids(owner)) {
      const reads = ids.map(async (id) => {
        const [holder, key] = JSON.parse(id) as [string, string];
        const fields = await this.read(holder, key);
        if (fields && listed.size < limit) listed.set(id, { owner: holder, key, fields });
      });
      await Promise.all(reads);
      if (listed.size >= limit) break;
    }
    return [...listed.values()];
  }

  usage(): Promise<Usage> {
    return this.#ledger.settle();
  }

  async #write(owner: string, key: string, change: Change): Promise<Written> {
    const { set, merge } = planOf(change);
    const { pinned = false, session, maxPerSession: max = Infinity } = change;
    const prefix = this.#prefix;
    const id = nameOf(owner, key);
    const version = newVersion();
    const ttlMs = wholeTtl(change.ttlMs);
    const sent = encodeRecord(headOf(version, pinned ? 'P' : '-', change), set);
    const overhead = BYTES_PER_RECORD + id.length;
    const names = [`${prefix}:${id}`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const { when = false } = change;
    const length = Buffer.byteLength(sent);
    const [room, credit] = this.#roomFor(owner, overhead);
    // What differs from one write to the next is kept out of the parameters, which many then share.
    const values = typeof when === 'object' ? [sent, conditionOf(when) as string] : [sent];
    const parameters = [
      typeof when === 'object' ? 'line' : when,
      String(ttlMs),
      session !== undefined,
      max < Infinity && max,
      merge,
    ];
    if (merge || length > room) parameters.push(room, credit);
    const shard = this.link.shardOf(owner);
    const reply = await this.link.run<WriteReply>(shard, 'write', names, parameters, values);

    const [status, detail, stamp] = Array.isArray(reply) ? reply : ['written', undefined, reply];
    switch (String(status)) {
      case 'full':
        return { outcome: 'full' };
      case 'unmet':
        return { outcome: 'unmet', fields: detail && decodeRecord(detail) };
      case 'other-origin':
        // A record keeps the session and tenant that created it, so it is sent again under those.
        return this.#write(owner, key, { ...change, ...parseOrigin(detail!) });
      case 'crowded':
        // It has been written, and its session is now past its cap.
        this.items.noteCrowded(prefix, { owner, session: session!, max, newest: id });
    }
    const merged = detail?.length ? detail : undefined;
    const bytes = overhead + (merged?.length ?? length);
    this.#ledger.note({ owner, id, stamp: Number(stamp), version, bytes, ttlMs, pinned });
    return { outcome: 'written', fields: merged ? decodeRecord(merged) : set };
  }

  /**
   * How long the record may be, and what a pinned one that it replaces frees beyond its length.
   * Redis checks only a length, so in a share that counts entries either any length fits or none.
   */
  #roomFor(owner: string, overhead: number): [room: number, credit: number] {
    const room = this.#ledger.roomFor(owner);
    if (this.limits.maxBytes !== undefined) return [room - overhead, overhead];
    return [room >= 1 ? ANY_LENGTH : -1, ANY_LENGTH];
  }
}

function conditionOf(when: Change['when']): string | false {
  return typeof when === 'object' ? `\n${lineOf(when.field, when.is)}` : (when ?? false);
}

/**
 * The fields to send, and what Redis must do to the stored ones before it adds them: remove some,
 * and add to others. With no `merge` they are the whole result, and Redis need not look into them.
 */
function planOf({ when, replace, remove = [], set = {}, add }: Change) {
  const afresh = replace || when === 'absent';
  const amounts: [name: string, amount: number][] = [];
  for (const [name, amount] of add ? Object.entries(add) : []) {
    const start = Object.hasOwn(set, name)
      ? set[name]
      : afresh || remove.includes(name)
        ? 0
        : undefined;
    if (start === undefined) amounts.push([quoted(name), amount]);
    else set = { ...set, [name]: (typeof start === 'number' ? start : 0) + amount };
  }
  if (afresh) return { set, merge: false };
  const gone = new Set([...remove, ...Object.keys(set)]);
  return { set, merge: { remove: Array.from(gone, quoted), add: Object.fromEntries(amounts) } };
}
