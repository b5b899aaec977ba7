import { setTimeout as sleep } from 'node:timers/promises';
import { nameOf, parseOrigin } from './encoding.js';
import { Ledger, SETTLE_MS } from './ledger.js';
import type { Link } from './link.js';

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
  share: string;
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
  readonly #crowded = new Map<string, CrowdedSession>();
  #trimming: Promise<unknown> = Promise.resolve();

  constructor(private readonly link: Link) {}

  ledgerOf(share: string): Ledger {
    let ledger = this.#ledgers.get(share);
    if (ledger) return ledger;
    const evict = (id: string, version: string) => this.remove(share, id, { version });
    this.#ledgers.set(share, (ledger = new Ledger(this.link, share, evict)));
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

  async dropSession(owner: string, session: string, tenant: string | undefined): Promise<void> {
    const members = await this.#membersOf(owner, session);
    await Promise.all(members.map(({ share, id }) => this.remove(share, id, { session, tenant })));
  }

  /** Soon evicts the session's records in that share which expire first, down to `max`. */
  trimLater(crowded: CrowdedSession): void {
    if (this.#crowded.size === 0) setTimeout(() => void this.trim(), SETTLE_MS).unref();
    this.#crowded.set(nameOf(crowded.share, crowded.owner, crowded.session), crowded);
  }

  /** Never rejects. A session that it fails to trim is trimmed after its next write. */
  trim(): Promise<unknown> {
    const sessions = [...this.#crowded.values()];
    this.#crowded.clear();
    const trimAll = () => Promise.allSettled(sessions.map((each) => this.#trimSession(each)));
    return (this.#trimming = this.#trimming.then(trimAll));
  }

  /** Reports all that this instance has changed. */
  async settle(): Promise<void> {
    await this.trim();
    const unsettled = [...this.#ledgers.values()].filter((ledger) => !ledger.settled);
    await Promise.all(unsettled.map((ledger) => ledger.settle()));
  }

  async clear(): Promise<void> {
    // The ledgers name what there is, so other instances are given time to report to them.
    await Promise.all([this.settle(), sleep(4 * SETTLE_MS)]);
    const shares = await this.link.run<Buffer[]>(this.link.shards[0]!, 'listShares', ['shares']);
    for (const share of shares.map(String)) {
      const ledger = this.ledgerOf(share);
      for (let ids; (ids = await ledger.strikeSome()).length > 0;) {
        await Promise.all(ids.map((id) => this.remove(share, id)));
      }
    }
  }

  async #trimSession({ share, owner, session, max, newest }: CrowdedSession): Promise<void> {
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
