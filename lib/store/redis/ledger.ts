import { inSlices } from '../../in-slices.js';
import type { ShareLimits, Usage } from '../contract.js';
import { isPrincipalOwner } from '../owner.js';
import { type PinLimits, scaleOf } from '../sizes.js';
import { quoted } from './encoding.js';
import type { Link } from './link.js';
import { SerialJob } from './serial-job.js';

/** How long a change waits, so that many reach the ledger together. */
export const SETTLE_MS = 100;
const RETRY_MS = 500;
const MAX_CHANGES_PER_COMMAND = 250;
/** While the ledger alone is out of reach, items past this go uncounted until they expire. */
const MAX_WAITING_CHANGES = 100_000;
/** A removal is remembered for this long, since another instance may yet report the item itself. */
const REMOVAL_KEPT_MS = 2000;
/** A ranking's score is a double, which needs some of its 53 bits for the fraction. */
const MAX_LIMIT = 2 ** 46;
const KEYS = ['entries', 'expiries', 'queue', 'totals', 'ranking:principals', 'ranking:others'];

/** A record or a log, as it stood after a change. */
export interface Entry {
  owner: string;
  /** Its owner and key, by `nameOf`. */
  id: string;
  /** Redis's clock at the change, in microseconds. */
  stamp: number;
  version: string;
  bytes: number;
  ttlMs: number;
  pinned: boolean;
}

interface Remover {
  /** Removes the item unless it has been written again since that version. */
  evict(id: string, version: string): Promise<unknown>;
  trimSessions(): Promise<unknown>;
}

type Removal = Pick<Entry, 'id' | 'stamp'>;
type Settled = [victims: Buffer[], ...figures: number[]];

/**
 * What one share holds, for all shards together. Each instance reports its own changes a
 * little after it has made them, and evicts whatever then no longer fits.
 */
export class Ledger {
  /** Undefined for a share that this instance has not opened, and for which it evicts nothing. */
  limits: ShareLimits | undefined;
  /** Given these, an entry that asks to be pinned is pinned only if it fits them. */
  pinLimits: PinLimits | false = false;
  readonly #keys: string[];
  #changes = new Map<string, Entry | Removal>();
  /** Lines that are out of the ledger, and whose items are still to be removed. */
  #victims: string[] = [];
  /** Weights as Redis last gave them, with all that this instance has added since. */
  #pinned = 0;
  #principals = 0;
  #timer: NodeJS.Timeout | undefined;
  readonly #settling = new SerialJob(
    () => this.#settleNow(),
    () => this.#settleIn(RETRY_MS),
  );

  constructor(
    private readonly link: Link,
    prefix: string,
    private readonly remover: Remover,
  ) {
    // The plural gives `logs:entries` and `idempotency:records:entries`, which no item can be named.
    this.#keys = KEYS.map((key) => `${prefix}s:${key}`);
  }

  get settled(): boolean {
    return this.#changes.size === 0 && this.#victims.length === 0;
  }

  /** The weight that eviction could free for this owner, or a little less. */
  roomFor(owner: string): number {
    const yields = this.limits!.principalsFirst && !isPrincipalOwner(owner);
    return this.#limit()! - this.#pinned - (yields ? this.#principals : 0);
  }

  note(change: Entry | Removal): void {
    const earlier = this.#changes.get(change.id);
    if (earlier ? earlier.stamp > change.stamp : this.#changes.size >= MAX_WAITING_CHANGES) return;
    this.#changes.set(change.id, change);
    this.#reserve(change);
    this.#settleIn(SETTLE_MS);
  }

  /** Resolves once all that has been noted so far is in the ledger, and the share fits. */
  settle(): Promise<Usage> {
    return this.#settling.run();
  }

  /** The ids of one owner's entries, or of all, a page at a time. */
  async *ids(owner: string | undefined): AsyncGenerator<string[]> {
    await this.settle();
    const starts =
      owner === undefined ? ['P', 'o', 'p'] : [true, false].map((each) => startOf(owner, each));
    for (const start of starts) {
      for (let from = `[${start}`; ;) {
        const range = [from, `(${start}\x7f`, MAX_CHANGES_PER_COMMAND];
        const lines = (await this.#run<Buffer[]>('listEntries', range)).map(String);
        yield lines.map((line) => parseLine(line).id);
        if (lines.length < MAX_CHANGES_PER_COMMAND) break;
        from = `(${lines.at(-1)}`;
      }
    }
  }

  #settleIn(ms: number): void {
    if (this.link.closed || this.#timer) return;
    this.#timer = setTimeout(() => {
      this.#timer = undefined;
      if (!this.settled) this.settle().catch(() => {});
    }, ms).unref();
  }

  async #settleNow(): Promise<Usage> {
    // First, so that the room which a session gives up spares another owner's record.
    await this.remover.trimSessions();
    const changes = [...this.#changes.values()];
    for (;;) {
      const some = changes.splice(0, MAX_CHANGES_PER_COMMAND);
      const terms = [
        (changes.length === 0 && this.#limit()) ?? false,
        this.limits?.principalsFirst ?? false,
        this.pinLimits,
      ];
      const values: string[] = [];
      for (const change of some) this.#encode(change, values);
      const parameters = [some.length, ...terms];
      const [victims, ...figures] = await this.#run<Settled>('settle', parameters, values);
      const [more, entries = 0, bytes = 0, pinned = 0, principals = 0] = figures.map(Number);
      for (const change of some) {
        if (this.#changes.get(change.id) === change) this.#changes.delete(change.id);
      }
      this.#victims.push(...victims.map(String));
      if (more || changes.length > 0) continue;

      [this.#pinned, this.#principals] = [pinned, principals];
      for (const change of this.#changes.values()) this.#reserve(change);
      await this.#removeVictims();
      return { entries, bytes };
    }
  }

  async #removeVictims(): Promise<void> {
    await inSlices(this.#victims.splice(0), async (line) => {
      const { id, version } = parseLine(line);
      await this.remover.evict(id, version).catch(() => this.#victims.push(line));
    });
    if (this.#victims.length > 0) this.#settleIn(RETRY_MS);
  }

  #reserve(change: Entry | Removal): void {
    if (!('owner' in change)) return;
    if (change.pinned) this.#pinned += this.#weightOf(change);
    else if (isPrincipalOwner(change.owner)) this.#principals += this.#weightOf(change);
  }

  /**
   * An entry's line holds its kind and owner, stamp, weight, bytes, version and id. A removal's
   * holds a dash and the stamp.
   */
  #encode(change: Entry | Removal, values: string[]): void {
    const { id, stamp } = change;
    const after = (ms: number) => String(Math.floor(stamp / 1000) + ms);
    if (!('owner' in change)) return void values.push(id, `-\t${stamp}`, after(REMOVAL_KEPT_MS));
    const { owner, version, bytes, ttlMs, pinned } = change;
    const line = `${startOf(owner, pinned)}${stamp}\t${this.#weightOf(change)}\t${bytes}\t${version}\t${id}`;
    values.push(id, line, after(ttlMs));
  }

  #weightOf({ bytes }: Entry): number {
    return scaleOf(this.limits!).weigh(bytes);
  }

  #limit(): number | undefined {
    const { limits } = this;
    if (!limits) return undefined;
    return Math.min(scaleOf(limits).limit, MAX_LIMIT);
  }

  /** All ledgers are in the first shard. */
  #run<Result>(name: string, parameters: unknown[], values: string[] = []): Promise<Result> {
    return this.link.enqueue(this.link.shards[0]!, { name, keys: this.#keys, parameters, values });
  }
}

/** The kind is `P` for a pinned entry, `p` for any other of a principal, and `o` for the rest. */
function startOf(owner: string, pinned: boolean): string {
  return `${pinned ? 'P' : isPrincipalOwner(owner) ? 'p' : 'o'}${quoted(owner)}\t`;
}

function parseLine(line: string): { version: string; id: string } {
  const [version, id] = line.split('\t').slice(-2) as [string, string];
  return { version, id };
}
