import { setTimeout as sleep } from 'node:timers/promises';
import { inSlices } from '../../in-slices.js';
import { nameOf, ownerIn, ownerPrefix, parseOrigin, quoted } from './encoding.js';
import { Ledger, SETTLE_MS } from './ledger.js';
import type { Link } from './link.js';
import type { Shard } from './shards.js';

/** What the name of each log starts with. Those of a share's records start with `<its name>:record`. */
export const LOG_PREFIX = 'log';
const ITEM_NAME = /^(log|[^:]*:record):(\[.*\])$/s;

interface Item {
  prefix: string;
  id: string;
}

/** Which item `remove` may take. */
interface RemovalTerms {
  session?: string | undefined;
  tenant?: string | undefined;
  version?: string;
  /** It is only to make room, so a pinned record is spared and an open log of events is trimmed. */
  evicting?: boolean;
}

/** 0 if the item was spared. It has no origin if it was gone already. */
export type Removed = 0 | '0' | [stamp: number, origin?: Buffer];

interface CrowdedSession {
  owner: string;
  session: string;
  max: number;
  newest: string;
}

/** The names of a log's figures and of its content. */
export function logKeys(id: string): string[] {
  return [`${LOG_PREFIX}:${id}`, `${LOG_PREFIX}:${id}:content`];
}

export function sessionIndex(owner: string, session: string): string {
  return `session:${nameOf(owner, session)}`;
}

/**
 * Finds and removes items, which are records and logs. An item's name is `<prefix>:<id>`. A script
 * may touch only the keys that it declares, so each job here first reads names and then acts on
 * them, and the script that acts checks the item again.
 */
export class Items {
  readonly #ledgers = new Map<string, Ledger>();
  /** By prefix, and then by owner and session. */
  readonly #crowded = new Map<string, Map<string, CrowdedSession>>();

  constructor(private readonly link: Link) {}

  ledgerOf(prefix: string): Ledger {
    let ledger = this.#ledgers.get(prefix);
    if (ledger) return ledger;
    ledger = new Ledger(this.link, prefix, {
      evict: (id, version) => this.remove(prefix, id, { evicting: true, version }),
      trimSessions: () => this.#trimSessions(prefix),
    });
    this.#ledgers.set(prefix, ledger);
    return ledger;
  }

  /** Resolves to whether the item is gone. */
  async remove(prefix: string, id: string, terms: RemovalTerms = {}): Promise<boolean> {
    const owner = ownerIn(id);
    const { session, tenant, evicting = false, version = '' } = terms;
    const names = prefix === LOG_PREFIX ? logKeys(id) : [`${prefix}:${id}`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const origin = [session, tenant].map((each) => each !== undefined && quoted(each));
    const shard = this.link.shardOf(owner);
    const reply = await this.link.run<Removed>(
      shard,
      'remove',
      names,
      [evicting, ...origin],
      [version],
    );
    if (!Array.isArray(reply)) return false;
    // The ledger has chosen what is evicted, and needs no word of it.
    if (!version && reply[1]) this.ledgerOf(prefix).note({ id, stamp: Number(reply[0]) });
    if (session === undefined) this.unlist(prefix, id, reply[1]);
    return true;
  }

  /** Takes a removed item out of its session's index, where it would count until its expiry. */
  unlist(prefix: string, id: string, origin: Buffer | undefined): void {
    const session = origin && parseOrigin(origin).session;
    if (session === undefined) return;
    const owner = ownerIn(id);
    const names = [`${prefix}:${id}`, sessionIndex(owner, session)];
    this.link.run(this.link.shardOf(owner), 'unlist', names, [quoted(session)]).catch(() => {});
  }

  async dropSession(
    owner: string,
    session: string | undefined,
    tenant: string | undefined,
  ): Promise<void> {
    await this.link.settled(owner);
    const removeAll = (items: Item[]) =>
      inSlices(items, ({ prefix, id }) => this.remove(prefix, id, { session, tenant }));
    if (session !== undefined) return removeAll(await this.#membersOf(owner, session));
    // The ledgers would be quicker to ask, but lack the last writes of an instance that was killed.
    const shard = this.link.shardOf(owner);
    const start = `:${ownerPrefix(owner)}`.replaceAll(/[*?[\]\\]/g, '\\$&');
    for await (const keys of this.#scan(shard, `${tagOf(shard.root)}*${start}*`)) {
      // The pattern can also match within another owner's key.
      await removeAll(itemsAmong(keys.map(nameIn)).filter(({ id }) => ownerIn(id) === owner));
    }
  }

  /** When the share is next settled, the session keeps only the `max` records that expire last. */
  noteCrowded(prefix: string, crowded: CrowdedSession): void {
    const sessions = this.#crowded.get(prefix) ?? new Map<string, CrowdedSession>();
    this.#crowded.set(prefix, sessions.set(nameOf(crowded.owner, crowded.session), crowded));
  }

  /** Reports all that this instance has changed. */
  async settle(): Promise<void> {
    const unsettled = [...this.#ledgers.values()].filter((ledger) => !ledger.settled);
    await Promise.all(unsettled.map((ledger) => ledger.settle()));
  }

  /** Removes every key of this format, but for the marks that tell writers of their logs' removal. */
  async clear(): Promise<void> {
    const { link } = this;
    await link.settled();
    // A report that came afterwards would enter what is gone, so other instances are given time.
    await Promise.all([this.settle(), sleep(3 * SETTLE_MS)]);
    const shards = new Map(link.shards.map((shard) => [tagOf(shard.root), shard]));
    for (const sample of await link.servers.oneShardPerServer()) {
      for await (const keys of this.#scan(sample, '{*}:*')) {
        await inSlices(keys, async (key) => {
          const [shard, name] = [shards.get(tagOf(key)), nameIn(key)];
          const [item] = itemsAmong([name]);
          if (item) await this.remove(item.prefix, item.id);
          else if (shard) await link.run(shard, 'unlink', [name]);
        });
      }
    }
  }

  /** Walks all the keys of the shard's server, a page at a time. */
  async *#scan(shard: Shard, pattern: string): AsyncGenerator<string[]> {
    let cursor = '0';
    do {
      const page = await this.link.run<[Buffer, Buffer[]]>(shard, 'scan', [], [cursor, pattern]);
      yield page[1].map(String);
      cursor = String(page[0]);
    } while (cursor !== '0');
  }

  /** A session that this fails to trim is trimmed after its next write. */
  #trimSessions(prefix: string): Promise<unknown> {
    const sessions = this.#crowded.get(prefix)?.values() ?? [];
    this.#crowded.delete(prefix);
    return Promise.allSettled(Array.from(sessions, (each) => this.#trimSession(prefix, each)));
  }

  async #trimSession(prefix: string, crowded: CrowdedSession): Promise<void> {
    const { owner, session, max, newest } = crowded;
    const members = await this.#membersOf(owner, session);
    const candidates = members.filter((each) => each.prefix === prefix && each.id !== newest);
    for (let excess = candidates.length + 1 - max; excess > 0 && candidates.length > 0;) {
      const some = candidates.splice(0, excess);
      const removals = some.map(({ id }) => this.remove(prefix, id, { session, evicting: true }));
      excess -= (await Promise.all(removals)).filter(Boolean).length;
    }
  }

  async #membersOf(owner: string, session: string): Promise<Item[]> {
    const index = sessionIndex(owner, session);
    const names = await this.link.run<Buffer[]>(this.link.shardOf(owner), 'members', [index]);
    return itemsAmong(names.map(String));
  }
}

function itemsAmong(names: string[]): Item[] {
  return names.flatMap((name) => {
    const [, prefix, id] = ITEM_NAME.exec(name) ?? [];
    return prefix && id ? [{ prefix, id }] : [];
  });
}

function tagOf(key: string): string {
  return key.slice(key.indexOf('{'), key.indexOf('}') + 1);
}

function nameIn(key: string): string {
  return key.slice(key.indexOf('}:') + 2);
}
