import { setTimeout as sleep } from 'node:timers/promises';
import { nameOf, parseOrigin } from './encoding.js';
import { Ledger, SETTLE_MS } from './ledger.js';
import { inGroups, type Link } from './link.js';

/** What the name of each log starts with. A share of records has `<its name>:record`. */
export const LOGS = 'log';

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
    const [owner] = JSON.parse(id) as [string];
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
    const members = await (session === undefined
      ? this.#allOf(owner)
      : this.#membersOf(owner, session));
    await inGroups(members, ({ share, id }) => this.remove(share, id, { session, tenant }));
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

  async clear(): Promise<void> {
    for (const share of await this.#settledShares()) {
      const ledger = this.ledgerOf(share);
      for (let ids; (ids = await ledger.strikeSome()).length > 0;) {
        await Promise.all(ids.map((id) => this.remove(share, id)));
      }
    }
  }

  /** The ledgers name what there is, so other instances are given time to report to them. */
  async #settledShares(): Promise<string[]> {
    await Promise.all([this.settle(), sleep(4 * SETTLE_MS)]);
    const shares = await this.link.run<Buffer[]>(this.link.shards[0]!, 'listShares', ['shares']);
    return shares.map(String);
  }

  async #allOf(owner: string): Promise<{ share: string; id: string }[]> {
    const items = [];
    for (const share of await this.#settledShares()) {
      for await (const ids of this.ledgerOf(share).ids(owner))
        items.push(...ids.map((id) => ({ share, id })));
    }
    return items;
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

  async #membersOf(owner: string, session: string): Promise<{ share: string; id: string }[]> {
    const index = sessionIndex(owner, session);
    const names = await this.link.run<Buffer[]>(this.link.shardOf(owner), 'members', [index]);
    return names.map(String).map((name) => {
      const colon = name.indexOf(':[');
      return { share: name.slice(0, colon), id: name.slice(colon + 1) };
    });
  }
}
