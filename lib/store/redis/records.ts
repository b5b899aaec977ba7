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
import { isPrincipalOwner } from '../owner.js';
import type { Argument } from './client.js';
import { decodeFields, encode, nameOf } from './encoding.js';
import type { Link } from './link.js';
import { CLEAR, DELETE, DROP_SESSION, LIST, READ, USAGE, WRITE } from './record-scripts.js';
import { type Script, wholeTtl } from './script.js';
import type { Shard } from './shard.js';

const MAX_LISTED = 2 ** 31;

export class RedisRecords implements Records {
  readonly #link: Link;
  readonly #share: string;
  readonly #limits: ShareLimits;

  constructor(link: Link, name: string, limits: ShareLimits) {
    this.#link = link;
    this.#share = encodeURIComponent(name);
    this.#limits = limits;
  }

  async read(owner: string, key: string): Promise<Fields | undefined> {
    return fieldsIfAny(await this.#run<Buffer[]>(READ, owner, key, {}));
  }

  async write(owner: string, key: string, change: Change): Promise<Written> {
    const { set = {}, add = {}, remove = [], session, maxPerSession } = change;
    const input = {
      ...this.#limits,
      owner: nameOf(owner),
      kind: isPrincipalOwner(owner) ? 'principals' : 'others',
      session: session === undefined ? undefined : nameOf(owner, session),
      maxPerSession: maxPerSession === Infinity ? undefined : maxPerSession,
      when: encodeCondition(change.when),
      replace: change.replace,
      remove: remove.map(encode),
      add: Object.fromEntries(Object.entries(add).map(([name, amount]) => [encode(name), amount])),
      pinned: change.pinned,
      ttlMs: wholeTtl(change.ttlMs),
    };
    const values = Object.entries(set).flat().map(encode);
    const [status, hash] = await this.#run<[Buffer, Buffer[]]>(WRITE, owner, key, input, values);
    const outcome = status.toString() as Written['outcome'];
    if (outcome === 'written') return { outcome, fields: { ...set, ...decodeFields(hash) } };
    return outcome === 'unmet' ? { outcome, fields: fieldsIfAny(hash) } : { outcome };
  }

  async delete(owner: string, key: string, _now: number, when?: FieldIs): Promise<boolean> {
    return Number(await this.#run(DELETE, owner, key, { when: encodeCondition(when) })) === 1;
  }

  async list(owner: string | undefined, limit: number): Promise<Listed[]> {
    const input = {
      share: this.#share,
      owner: owner === undefined ? undefined : nameOf(owner),
      limit: Math.min(limit, MAX_LISTED),
    };
    const shards = this.#link.shardsOf(owner);
    const found = await Promise.all(
      shards.map((shard) => this.#link.run<[Buffer, Buffer[]][]>(shard, LIST, input)),
    );
    return found
      .flat()
      .slice(0, limit)
      .map(([id, hash]) => {
        const [holder, key] = JSON.parse(id.toString()) as [string, string];
        return { owner: holder, key, fields: decodeFields(hash) };
      });
  }

  async usage(): Promise<Usage> {
    const usages = await Promise.all(this.#link.shards.map((shard) => this.#usageOf(shard)));
    return usages.reduce((a, b) => ({ entries: a.entries + b.entries, bytes: a.bytes + b.bytes }));
  }

  async #usageOf(shard: Shard): Promise<Usage> {
    const reply = await this.#link.run<unknown[]>(shard, USAGE, { share: this.#share });
    const [entries, bytes, stillReclaiming] = reply.map(Number) as [number, number, number];
    return stillReclaiming ? this.#usageOf(shard) : { entries, bytes };
  }

  #run<Result>(job: Script, owner: string, key: string, input: object, values?: Argument[]) {
    const about = { ...input, share: this.#share, id: nameOf(owner, key) };
    return this.#link.run<Result>(this.#link.shardOf(owner), job, about, values);
  }
}

export function dropSessionRecords(link: Link, owner: string, session: string): Promise<void> {
  return link.runToEnd(link.shardsOf(owner), DROP_SESSION, nameOf(owner, session));
}

export function clearRecords(link: Link): Promise<void> {
  return link.runToEnd(link.shards, CLEAR, {});
}

function encodeCondition(when: Change['when']): unknown {
  return typeof when === 'object' ? { field: encode(when.field), is: encode(when.is) } : when;
}

function fieldsIfAny(hash: Buffer[]): Fields | undefined {
  return hash.length === 0 ? undefined : decodeFields(hash);
}
