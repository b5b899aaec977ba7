import type { Fields } from '../../contract.js';
import { isPrincipalOwner } from '../../owner.js';
import { chargedName } from '../counters.js';
import { nameOf, ownerIn, ownerPrefix } from '../encoding.js';
import type { Link } from '../link.js';
import { script } from '../lua/script.js';
import { hashOf } from '../shards.js';

const CLUSTER_SHARDS = 16;
const PAGE = 500;
/** Marks a record that format 2 now answers for. Release 0.1.0 passes over such a field. */
const ADOPTED = 'adopted';

const COMMAND = script(`return { call(ARGV[2], KEYS[1], unpack(ARGV, 3)) }`);
const READ = script(`
if call('HEXISTS', KEYS[1], '${ADOPTED}') == 1 then return { 0, {} } end
return { call('PTTL', KEYS[1]), call('HGETALL', KEYS[1]) }`);
const MARK = script(`
if call('EXISTS', KEYS[1]) == 1 then call('HSET', KEYS[1], '${ADOPTED}', '1') end`);
const COUNT = script(`return { call('PTTL', KEYS[1]), tonumber(call('GET', KEYS[1])) or 0 }`);

export interface FormerRecord {
  fields: Fields;
  ttlMs: number;
  /** From now on it is not found again. It stays in Redis, for an instance that still runs 0.1.0. */
  retire(): Promise<unknown>;
}

/** Reads and deletes the keys of stored format 1, which `docs/redis.md` describes. */
export class FormerKeys {
  readonly #roots: string[];

  constructor(
    private readonly link: Link,
    prefix: string,
  ) {
    const length = link.shards.length === 1 ? 1 : CLUSTER_SHARDS;
    this.#roots = Array.from({ length }, (_, shard) => `${prefix}v1:{${shard}}:`);
  }

  /** Both of these keys expire with the last of what they list. */
  async anyLeft(): Promise<boolean> {
    const lists = this.#roots.flatMap((root) => [`${root}shares`, `${root}counters`]);
    const found = await Promise.all(lists.map((key) => this.#command('EXISTS', key)));
    return found.some((exists) => Number(exists) === 1);
  }

  sharesOf(owner: string): Promise<string[]> {
    return this.#strings('SMEMBERS', `${this.#rootOf(owner)}shares`);
  }

  async record(share: string, owner: string, key: string): Promise<FormerRecord | undefined> {
    const name = `${this.#rootOf(owner)}${share}:record:${nameOf(owner, key)}`;
    const [ttlMs, hash] = await this.link.evaluate<[number, Buffer[]]>(READ, [name]);
    if (hash.length === 0) return undefined;
    return {
      fields: fieldsOf(hash),
      ttlMs: Number(ttlMs),
      retire: () => this.link.evaluate(MARK, [name]),
    };
  }

  /** `id` is the counter's owner, session and key, by `nameOf`. The count is 0 if there is none. */
  async counter(owner: string, id: string): Promise<{ ttlMs: number; count: number }> {
    const name = `${this.#rootOf(owner)}counter:${id}`;
    const [ttlMs, count] = await this.link.evaluate<[number, number]>(COUNT, [name]);
    return { ttlMs: Number(ttlMs), count: Number(count) };
  }

  /** The mark of what has been copied goes too, or it would hide what 0.1.0 counts afterwards. */
  async dropCounter(id: string): Promise<void> {
    const owner = ownerIn(id);
    await this.#command('UNLINK', `${this.#rootOf(owner)}counter:${id}`);
    await this.link.run(this.link.shardOf(owner), 'unlink', [chargedName(id)]);
  }

  /** The owners and keys of a share's records, of one owner or of all, a page at a time. */
  async *list(share: string, owner: string | undefined): AsyncGenerator<[string, string][]> {
    const indexes =
      owner === undefined
        ? this.#roots.map((root) => `${root}${share}:expiries`)
        : [`${this.#rootOf(owner)}${share}:owner:${nameOf(owner)}`];
    for (const index of indexes) {
      for await (const ids of this.#members(index))
        yield ids.map((id) => JSON.parse(id) as [string, string]);
    }
  }

  async dropRecords(owner: string, session: string | undefined): Promise<void> {
    const root = this.#rootOf(owner);
    const list =
      session === undefined ? `owner:${nameOf(owner)}` : `session:${nameOf(owner, session)}`;
    for (const share of await this.sharesOf(owner)) {
      await this.#dropListed(`${root}${share}:${list}`, `${root}${share}:record:`);
    }
  }

  /** Owners with no principal had one list for each session. No owner means any of those. */
  async dropCounters(owner: string | undefined, session: string): Promise<void> {
    const list = nameOf(
      owner !== undefined && isPrincipalOwner(owner) ? owner : undefined,
      session,
    );
    const start = owner === undefined ? '' : ownerPrefix(owner);
    const roots = owner === undefined ? this.#roots : [this.#rootOf(owner)];
    const dropIn = async (root: string) => {
      for await (const ids of this.#members(`${root}counters:${list}`)) {
        const own = ids.filter((id) => id.startsWith(start));
        await Promise.all(own.map((id) => this.dropCounter(id)));
      }
    };
    await Promise.all(roots.map(dropIn));
  }

  /** The other lists are left to expire: they only name keys. */
  async clear(): Promise<void> {
    for (const root of this.#roots) {
      for (const share of await this.#strings('SMEMBERS', `${root}shares`)) {
        await this.#dropListed(`${root}${share}:expiries`, `${root}${share}:record:`);
      }
      await this.#dropListed(`${root}counters`, `${root}counter:`);
      await Promise.all(['shares', 'counters'].map((list) => this.#command('UNLINK', root + list)));
    }
  }

  /** An owner's counters. Only the list of all counters names them. */
  async *counters(owner: string): AsyncGenerator<[session: string | undefined, key: string]> {
    for await (const ids of this.#members(`${this.#rootOf(owner)}counters`)) {
      for (const id of ids) {
        const [found, session, key] = JSON.parse(id) as [string, string | null, string];
        if (found === owner) yield [session ?? undefined, key];
      }
    }
  }

  async #dropListed(index: string, keyPrefix: string): Promise<void> {
    for await (const ids of this.#members(index)) {
      await Promise.all(ids.map((id) => this.#command('UNLINK', keyPrefix + id)));
    }
  }

  async *#members(index: string): AsyncGenerator<string[]> {
    for (let from = 0; ; from += PAGE) {
      const page = await this.#strings('ZRANGE', index, String(from), String(from + PAGE - 1));
      yield page;
      if (page.length < PAGE) return;
    }
  }

  #rootOf(owner: string): string {
    return this.#roots[hashOf(owner) % this.#roots.length]!;
  }

  async #strings(command: string, key: string, ...args: string[]): Promise<string[]> {
    return ((await this.#command(command, key, ...args)) as Buffer[]).map(String);
  }

  async #command(command: string, key: string, ...args: string[]): Promise<unknown> {
    return (await this.link.evaluate<unknown[]>(COMMAND, [key], [command, ...args]))[0];
  }
}

/** Names are JSON text, and values are JSON or `b` and bytes. Any other name was the store's own. */
function fieldsOf(hash: Buffer[]): Fields {
  const fields: [string, Fields[string]][] = [];
  for (let at = 0; at < hash.length; at += 2) {
    const [name, value] = [hash[at]!.toString(), hash[at + 1]!];
    if (!name.startsWith('"')) continue;
    const isBytes = value.toString('latin1', 0, 1) === 'b';
    fields.push([
      JSON.parse(name) as string,
      isBytes ? value.subarray(1) : (JSON.parse(value.toString()) as string | number),
    ]);
  }
  return Object.fromEntries(fields);
}
