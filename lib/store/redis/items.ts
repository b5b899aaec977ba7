import { setTimeout as sleep } from 'node:timers/promises';
import { nameOf, ownerIn, parseOrigin } from './encoding.js';
import { Ledger, SETTLE_MS } from './ledger.js';
import { inGroups, type Link } from './link.js';
import type { Shard } from './shards.js';

/** What the name of each log starts with. A share of records has `<its name>:record`. */
export const LOGS = 'log';
const ITEM_NAME = /^(log|[^:]*:record):(\[.*\])$/s;

interface Item {
  share: string;
  id: string;
}

/** Which item `remove` may take. `lua/items.ts` reads these. */
interface RemovalTerms {
  session?: string | undefined;
  tenant?: string | undefined;
  version?: string;
  sparePinned?: boolean;
  onlyIfGone?: boolean;
}

/** 0 if the item was spared. It has no origin if it was gone already. */
export type Removed = 0 | '0' | [stamp: number, origin?: Buffer];

interface CrowdedSession {
  owner: string;
  session: string;
  max: number;
  newest: string;
}

export function sessionIndex(owner: string, session: string): string {
  return `session:${nameOf(owner, session)}`;
}

/**
 * Finds and removes items, which are records and logs. An item's name is `<share>:<id>`. A script
 * may touch only the keys that it declares, so each job here first reads names and then acts on
 * them, and the script that acts checks the item again.
 */
export class Items {
  readonly #ledgers = new Map<string, Ledger>();
  /** By share, and then by owner and session. */
  readonly #crowded = new Map<string, Map<string, CrowdedSession>>();

  constructor(private readonly link: Link) {}

  ledgerOf(share: string): Ledger {
    let ledger = this.#ledgers.get(share);
    if (ledger) return ledger;
    ledger = new Ledger(this.link, share, {
      evict: (id, version) => this.remove(share, id, { version }),
      trimSessions: () => this.#trimSessions(share),
    });
    this.#ledgers.set(share, ledger);
    return ledger;
  }

  /** Resolves to whether the item is gone. */
  async remove(share: string, id: string, terms: RemovalTerms = {}): Promise<boolean> {
    const owner = ownerIn(id);
    const { session, tenant } = terms;
    const names = [`${share}:${id}`, `${share}:${id}:content`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const encoded = { ...terms, session: JSON.stringify(session), tenant: JSON.stringify(tenant) };
    const reply = await this.link.run<Removed>(this.link.shardOf(owner), 'remove', names, [
      encoded,
    ]);
    if (!Array.isArray(reply)) return false;
    // The ledger has chosen what is evicted, and needs no word of it.
    if (!terms.version && reply[1]) this.ledgerOf(share).note({ id, stamp: Number(reply[0]) });
    if (session === undefined) this.unlist(share, id, reply[1]);
    return true;
  }

  /** Takes a removed item out of its session's index, where it would count until its expiry. */
  unlist(share: string, id: string, origin: Buffer | undefined): void {
    const session = origin && parseOrigin(origin).session;
    if (session === undefined) return;
    this.remove(share, id, { session, onlyIfGone: true }).catch(() => {});
  }

  async dropSession(
    owner: string,
    session: string | undefined,
    tenant: string | undefined,
  ): Promise<void> {
    const removeAll = (items: Item[]) =>
      inGroups(items, ({ share, id }) => this.remove(share, id, { session, tenant }));
    if (session !== undefined) return removeAll(await this.#membersOf(owner, session));
    // The ledgers would be quicker to ask, but lack the last writes of an instance that was killed.
    const shard = this.link.shardOf(owner);
    const start = `:${nameOf(owner).slice(0, -1)},`.replaceAll(/[*?[\]\\]/g, '\\$&');
    for await (const keys of this.#scan(shard, `${tagOf(shard.root)}*${start}*`)) {
      // The pattern can also match within another owner's key.
      await removeAll(itemsAmong(keys.map(nameIn)).filter(({ id }) => ownerIn(id) === owner));
    }
  }

  /** When the share is next settled, the session keeps only the `max` records that expire last. */
  noteCrowded(share: string, crowded: CrowdedSession): void {
    const sessions = this.#crowded.get(share) ?? new Map<string, CrowdedSession>();
    this.#crowded.set(share, sessions.set(nameOf(crowded.owner, crowded.session), crowded));
  }

  /** Reports all that this instance has changed. */
  async settle(): Promise<void> {
    const unsettled = [...this.#ledgers.values()].filter((ledger) => !ledger.settled);
    await Promise.all(unsettled.map((ledger) => ledger.settle()));
  }

  /** Removes every key of this format, the counters and the accounts among them. */
  async clear(): Promise<void> {
    const { link } = this;
    // A report that came afterwards would enter what is gone, so other instances are given time.
    await Promise.all([this.settle(), sleep(4 * SETTLE_MS)]);
    const shards = new Map(link.shards.map((shard) => [tagOf(shard.root), shard]));
    for (const sample of await link.servers.samples()) {
      for await (const keys of this.#scan(sample, '{*}:*')) {
        await inGroups(keys, async (key) => {
          const [shard, name] = [shards.get(tagOf(key)), nameIn(key)];
          const [item] = itemsAmong([name]);
          if (item) await this.remove(item.share, item.id);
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
  #trimSessions(share: string): Promise<unknown> {
    const sessions = this.#crowded.get(share)?.values() ?? [];
    this.#crowded.delete(share);
    return Promise.allSettled(Array.from(sessions, (each) => this.#trimSession(share, each)));
  }

  async #trimSession(share: string, crowded: CrowdedSession): Promise<void> {
    const { owner, session, max, newest } = crowded;
    const members = await this.#membersOf(owner, session);
    const candidates = members.filter((each) => each.share === share && each.id !== newest);
    for (let excess = candidates.length + 1 - max; excess > 0 && candidates.length > 0;) {
      const some = candidates.splice(0, excess);
      const removals = some.map(({ id }) => this.remove(share, id, { session, sparePinned: true }));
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
    const [, share, id] = ITEM_NAME.exec(name) ?? [];
    return share && id ? [{ share, id }] : [];
  });
}

function tagOf(key: string): string {
  return key.slice(key.indexOf('{'), key.indexOf('}') + 1);
}

function nameIn(key: string): string {
  return key.slice(key.indexOf('}:') + 2);
}
