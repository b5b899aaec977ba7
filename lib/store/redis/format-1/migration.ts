import type { IncomingMessage } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import type { Change, Charge, CounterName, Records } from '../../contract.js';
import type { RecordName, Upgrade } from '../../upgrade.js';
import type { RedisCounters } from '../counters.js';
import { nameOf } from '../encoding.js';
import type { FormerKeys, FormerRecord } from './keys.js';
import { formerGuardId, formerOwnerOf, formerWriteKey, MCP_SHARE } from './names.js';

type WriteName = Parameters<Upgrade['adoptWrite']>[0];
type McpSessionName = Parameters<Upgrade['adoptMcpSession']>[0];

const FOLLOW_EVERY_MS = 200;
const RECHECK_MS = 10_000;
const MAX_RENAMED = 50_000;
/** One user may have had a few tokens or cookies, each of which was an owner. */
const MAX_FORMER_OWNERS = 4;

/** Copies format 1's records and counters to where format 2 keeps them. */
export class Migration implements Upgrade {
  done = false;
  #check: { at: number; result: Promise<void> } | undefined;
  /** Today's owners that were others in format 1, as their requests have shown. */
  readonly #formerOwners = new LRUCache<string, string[]>({
    maxSize: MAX_RENAMED,
    sizeCalculation: () => 1,
  });
  /** Retries that come together share one copying of an answer, which may be large. */
  readonly #adoptingWrites = new Map<string, Promise<boolean>>();
  readonly #followed = new Set<string>();
  readonly #formerGuards = new Map<string, string>();
  /** Charges share one copying of a count, which is looked at again only after a while. */
  readonly #adoptedCounters = new LRUCache<string, Promise<void>>({
    maxSize: MAX_RENAMED,
    sizeCalculation: () => 1,
    ttl: RECHECK_MS,
  });

  constructor(
    private readonly counters: RedisCounters,
    private readonly keys: FormerKeys,
  ) {}

  /** Does the work only if a key of format 1 is left, which is asked again every so often. */
  async run(work: () => Promise<unknown>): Promise<void> {
    if (!this.#check || performance.now() - this.#check.at > RECHECK_MS) {
      this.#check = { at: performance.now(), result: this.#finishIfNoneLeft() };
    }
    await this.#check.result;
    if (!this.done) await work();
  }

  noteRequest(req: IncomingMessage, owner: string): void {
    const former = formerOwnerOf(req);
    if (former === undefined || former === owner) return;
    const others = (this.#formerOwners.get(owner) ?? []).filter((each) => each !== former);
    this.#formerOwners.set(owner, [former, ...others].slice(0, MAX_FORMER_OWNERS));
  }

  noteGuard(guard: { id: string; name: string; named: boolean }): void {
    if (this.#formerGuards.size < MAX_RENAMED)
      this.#formerGuards.set(guard.id, formerGuardId(guard));
  }

  /** The old record names no tenant, so it becomes that of the first request to ask for it. */
  adoptWrite({ session, target, key }: WriteName, to: RecordName): Promise<boolean> {
    const find = () =>
      this.#find(to.owner, (owner) =>
        this.keys.record('idempotency', owner, formerWriteKey(owner, session, target, key)),
      );
    const id = nameOf(to.key, ...this.#ownersOf(to.owner));
    const underWay = this.#adoptingWrites.get(id);
    if (underWay) return underWay;
    const adopting = this.#succeeds(async () => {
      const former = await find();
      if (!former) return;
      await copyWrite(former, to, session);
      if (former.fields.state === 'running')
        void this.#follow(String(former.fields.token), find, to, session);
    }).finally(() => this.#adoptingWrites.delete(id));
    this.#adoptingWrites.set(id, adopting);
    return adopting;
  }

  adoptMcpSession({ id, mount }: McpSessionName, to: RecordName): Promise<boolean> {
    return this.#succeeds(async () => {
      const former = await this.#find(to.owner, async (owner) => {
        const shares = (await this.keys.sharesOf(owner)).filter((share) => MCP_SHARE.test(share));
        const found = await Promise.all(shares.map((share) => this.keys.record(share, owner, id)));
        return found.find((record) => record?.fields.mount === mount);
      });
      if (former) await copy(former, to, former.fields.session as string | undefined);
    });
  }

  async adoptRecord(share: string, to: RecordName): Promise<void> {
    const former = await this.#find(to.owner, (owner) => this.keys.record(share, owner, to.key));
    if (!former) return;
    if (share === 'harness') return copy(former, to, /^session:(.*)/s.exec(to.key)?.[1]);

    const call = JSON.parse(former.fields.call as string) as {
      session?: string;
      paid?: { guard: string };
    };
    if (call.paid) call.paid.guard = this.#guardOf(call.paid.guard) ?? '';
    const fields = { ...former.fields, call: JSON.stringify(call) };
    return copy({ ...former, fields }, to, call.session);
  }

  /** For a listing. With no owner named, each record stays under the owner that it had. */
  async adoptShare(share: string, records: Records, owner: string | undefined): Promise<void> {
    for (const former of owner === undefined ? [undefined] : this.#ownersOf(owner)) {
      for await (const page of this.keys.list(share, former)) {
        await Promise.all(
          page.map(([found, key]) =>
            this.adoptRecord(share, { records, owner: owner ?? found, key }),
          ),
        );
      }
    }
  }

  async adoptCounters(charge: Charge, now: number): Promise<void> {
    const { owner, session, key, ceiling } = charge;
    const levels: CounterName[] = [{ session, key }];
    if (ceiling) levels.push({ session: undefined, key: ceiling.key });
    await Promise.all(
      levels.map((level) => {
        const id = JSON.stringify([owner, level]);
        const adopting = this.#adoptedCounters.get(id) ?? this.#adoptCounter(charge, level, now);
        if (!this.#adoptedCounters.has(id)) this.#adoptedCounters.set(id, adopting);
        adopting.catch(() => this.#adoptedCounters.delete(id));
        return adopting;
      }),
    );
  }

  async dropCounters(owner: string, matches: (counter: CounterName) => boolean): Promise<void> {
    for await (const [session, formerKey] of this.keys.counters(owner)) {
      // Format 1 had a letter for the kind, the guard, and then any agent or key after a tab.
      const [, kind, guard = '', rest = ''] = /^(.)([^\t]*)(.*)$/s.exec(formerKey)!;
      const id = this.#guardOf(guard);
      if (id && matches({ session, key: `${kind}${id}\t${rest}` }))
        await this.keys.dropCounter(nameOf(owner, session, formerKey));
    }
  }

  async dropSession(owner: string, session: string | undefined): Promise<void> {
    await Promise.all(this.#ownersOf(owner).map((each) => this.keys.dropRecords(each, session)));
  }

  async #adoptCounter(charge: Charge, { session, key }: CounterName, now: number): Promise<void> {
    // `flood/meter.ts` lays out the key. One with a calendar period between its tabs does not
    // match, and had no forerunner.
    const [, kind, id = '', rest = ''] = /^(.)([^\t]*)\t(\t.*)?$/s.exec(key) ?? [];
    const guard = this.#formerGuards.get(id);
    if (guard === undefined) return;
    const { owner } = charge;
    const formerId = nameOf(owner, session, `${kind}${guard}${rest}`);
    const { count, ttlMs } = await this.keys.counter(owner, formerId);
    // One with more than a window left is another guard's, which has been moved in the same deploy.
    if (count === 0 || ttlMs > charge.windowMs) return;
    const spent = {
      owner,
      session,
      key,
      cost: count,
      limit: Infinity,
      windowMs: ttlMs,
      ceiling: undefined,
      quota: charge.quota && key === (charge.ceiling ?? charge).key,
    };
    await this.counters.chargeUpTo(formerId, spent, now);
  }

  /** Keeps the copy of a write up to date while an instance of 0.1.0 is at work on it. */
  async #follow(
    token: string,
    find: () => Promise<FormerRecord | undefined>,
    to: RecordName,
    session: string | undefined,
  ) {
    const id = token + to.key;
    if (this.#followed.has(id)) return;
    this.#followed.add(id);
    try {
      for (let former; ;) {
        await sleep(FOLLOW_EVERY_MS, undefined, { ref: false });
        former = await find();
        if (former?.fields.token !== token) break;
        await copyWrite(former, to, session);
        if (former.fields.state !== 'running') return;
      }
      // It failed or was killed, or another instance has just copied its answer.
      const copied = await to.records.read(to.owner, to.key, 0);
      if (copied?.state === 'running')
        await to.records.delete(to.owner, to.key, 0, { field: 'token', is: token });
    } catch {
      // The copy runs out with the lease that it was made from.
    } finally {
      this.#followed.delete(id);
    }
  }

  #succeeds(work: () => Promise<void>): Promise<boolean> {
    return this.run(work).then(
      () => true,
      () => false,
    );
  }

  #guardOf(formerId: string): string | undefined {
    return [...this.#formerGuards].find(([, former]) => former === formerId)?.[0];
  }

  #ownersOf(owner: string): string[] {
    return [owner, ...(this.#formerOwners.get(owner) ?? [])];
  }

  async #find(owner: string, look: (owner: string) => Promise<FormerRecord | undefined>) {
    return (await Promise.all(this.#ownersOf(owner).map(look))).find(Boolean);
  }

  async #finishIfNoneLeft(): Promise<void> {
    // On a Cluster this asks every node, and one that is down must not fail the others' callers.
    this.done ||= !(await this.keys.anyLeft().catch(() => true));
    if (this.done)
      for (const kept of [this.#formerOwners, this.#formerGuards, this.#adoptedCounters])
        kept.clear();
  }
}

/** What format 2 holds already is newer, and stays. */
async function copy(former: FormerRecord, to: RecordName, session: string | undefined) {
  const change = { when: 'absent', set: former.fields, ttlMs: former.ttlMs, session } as const;
  const { outcome } = await to.records.write(to.owner, to.key, change, 0);
  if (outcome !== 'full') await former.retire();
}

/** A write that has not ended may yet change, so it is copied again over its own earlier copy. */
async function copyWrite(former: FormerRecord, to: RecordName, session: string | undefined) {
  const { fields: set, ttlMs } = former;
  const write = (when: Change['when']) =>
    to.records.write(to.owner, to.key, { when, replace: true, set, ttlMs, session }, 0);
  const { outcome } = await write('absent');
  if (outcome === 'unmet') await write({ field: 'token', is: String(set.token) });
  if (outcome !== 'full' && (set.state === 'done' || set.state === 'lost')) await former.retire();
}
