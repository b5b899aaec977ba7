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
  wholeTtl,
} from './encoding.js';
import { type Items, type Removed, sessionIndex } from './items.js';
import type { Ledger } from './ledger.js';
import type { Link } from './link.js';

/** What a record costs in Redis with its accounts, apart from its text. */
const BYTES_PER_RECORD = 1000;
/** More than any record's length, for a share that counts entries. */
const ANY_LENGTH = 2 ** 40;

/** A bare stamp says that the record was written just as it was sent. */
type WriteReply = number | [status: Buffer, detail?: Buffer, stamp?: number];

export class RedisRecords implements Records {
  readonly #share: string;
  readonly #ledger: Ledger;

  constructor(
    private readonly link: Link,
    private readonly items: Items,
    name: string,
    private readonly limits: ShareLimits,
  ) {
    this.#share = `${encodeURIComponent(name)}:record`;
    this.#ledger = items.ledgerOf(this.#share);
    this.#ledger.limits = limits;
  }

  async read(owner: string, key: string): Promise<Fields | undefined> {
    const names = [`${this.#share}:${nameOf(owner, key)}`];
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
    const names = [`${this.#share}:${id}`];
    const reply = await this.link.run<Removed>(shard, 'delete', names, [conditionOf(when)]);
    if (!Array.isArray(reply)) return false;
    this.#ledger.note({ id, stamp: Number(reply[0]) });
    this.items.unlist(this.#share, id, reply[1]);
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
    const { set = {}, pinned = false, session, maxPerSession: max = Infinity } = change;
    const share = this.#share;
    const id = nameOf(owner, key);
    const version = newVersion();
    const ttlMs = wholeTtl(change.ttlMs);
    const sent = encodeRecord(headOf(version, pinned ? 'P' : '-', change), set);
    const overhead = BYTES_PER_RECORD + id.length;
    const names = [`${share}:${id}`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const parameters = [
      conditionOf(change.when),
      String(ttlMs),
      ...this.#roomFor(owner, overhead),
      session !== undefined,
      max < Infinity && max,
      mergeOf(change),
    ];
    const shard = this.link.shardOf(owner);
    const reply = await this.link.run<WriteReply>(shard, 'write', names, parameters, [sent]);

    const [status, detail, stamp] = Array.isArray(reply) ? reply : ['written', undefined, reply];
    switch (String(status)) {
      case 'full':
        return { outcome: 'full' };
      case 'unmet':
        return { outcome: 'unmet', fields: detail && decodeRecord(detail) };
      case 'origin':
        return this.#write(owner, key, { ...change, ...parseOrigin(detail!) });
      case 'crowded':
        this.items.noteCrowded(share, { owner, session: session!, max, newest: id });
    }
    const merged = detail?.length ? detail : undefined;
    const bytes = overhead + Buffer.byteLength(merged ?? sent);
    this.#ledger.note({ owner, id, stamp: Number(stamp), version, bytes, ttlMs, pinned });
    return { outcome: 'written', fields: merged ? decodeRecord(merged) : set };
  }

  /** How long the record may be, and what a pinned one that it replaces frees beyond its length. */
  #roomFor(owner: string, overhead: number): [room: number, credit: number] {
    const room = this.#ledger.roomFor(owner);
    if (this.limits.maxBytes !== undefined) return [room - overhead, overhead];
    return [room >= 1 ? ANY_LENGTH : -1, ANY_LENGTH];
  }
}

function conditionOf(when: Change['when']): string | false {
  return typeof when === 'object' ? `\n${lineOf(when.field, when.is)}` : (when ?? false);
}

/** False where the record that is sent is the whole result, so that Redis need not look into it. */
function mergeOf({ when, replace, remove = [], add }: Change): object | false {
  if ((replace || when === 'absent') && !add) return false;
  const amounts = Object.entries(add ?? {}).map(([name, amount]) => [JSON.stringify(name), amount]);
  return {
    replace,
    remove: remove.map((name) => JSON.stringify(name)),
    add: Object.fromEntries(amounts),
  };
}
