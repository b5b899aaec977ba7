import { inSlices } from '../../in-slices.js';
import { Pending } from '../../pending.js';
import type { LogPage, LogTerms } from '../contract.js';
import { BYTES_PER_EVENT, UNCOUNTED_BYTES } from '../memory/log-content.js';
import { BYTES_PER_LOG, type MemoryLogs } from '../memory/logs.js';
import { headOf, newVersion, wholeTtl } from './encoding.js';
import { LOG_PREFIX, logKeys, sessionIndex } from './items.js';
import type { Entry, Ledger } from './ledger.js';
import type { Link } from './link.js';
import { BURST_MS, FOLLOWED_MS, MAX_OUTAGE_MS } from './lua/logs.js';
import { isShortText, newsOf } from './news.js';

/** An open log is weighed again after this long, however little it has changed. */
const REWEIGH_MS = 60_000;

export interface LogName {
  owner: string;
  /** Its owner and key, by `nameOf`. */
  id: string;
}

/** One write to a log, of about a page at most. It is safe to send again. */
export interface Piece {
  /** Used if this piece creates the log. */
  epoch: string;
  chunks: Buffer[];
  /** The state that the log is in after it. */
  state: LogPage['state'];
  /** How many events before it were dropped while they waited to be sent. */
  skipped: number;
  /** The cursor that it follows, or in a feed a number that no other piece from here has. */
  position: number;
}

export interface Receipt {
  state: LogPage['state'];
  last: number;
  /** Another instance has read the log lately. */
  followed: boolean;
}

/** When the ledger was last told of an open log, and how much has been sent to the log since. */
interface Weighing {
  at: number;
  added: number;
}

/** A log that is to be looked at again. */
interface Review {
  name: LogName;
  /** Where this instance's latest write left it. */
  last: number;
  ms: number;
  timer: NodeJS.Timeout;
}

type Reviewed =
  | 0
  | [stamp: number, epoch: Buffer, size: number, ttlMs: number, isBursting: number, inUse: number];

/** Writes pieces of logs to Redis, and keeps the ledger informed. */
export class LogSender {
  readonly instanceId = newVersion();
  /** The pieces that are on their way, by their log's id. */
  readonly pieces = new Pending<string>();
  readonly #weighed = new WeakMap<LogName, Weighing>();
  readonly #reviews = new Map<string, Review>();
  #closed = false;

  constructor(
    private readonly link: Link,
    private readonly ledger: Ledger,
    private readonly copies: MemoryLogs,
  ) {}

  /** Resolves to undefined if the log has been removed. */
  async send(name: LogName, terms: LogTerms, piece: Piece): Promise<Receipt | undefined> {
    const { link } = this;
    const { owner, id } = name;
    const { kind, session } = terms;
    const { chunks } = piece;
    const maxBytes = this.copies.limitOf(terms);
    const ttlMs = wholeTtl(terms.ttlMs);
    const names = logKeys(id);
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const ofLog = [kind, this.instanceId, maxBytes, ttlMs, session !== undefined];
    const parameters = [...ofLog, piece.state, piece.skipped, chunks.length, isShortText(chunks)];
    const values = [headOf(piece.epoch, 'L', terms), String(piece.position), ...chunks];
    const reply = await link
      .run(link.shardOf(owner), 'writeLog', names, parameters, values)
      .finally(this.pieces.begin(id));
    if (!Buffer.isBuffer(reply)) return undefined;

    const [stamp, version = '', state, last, size, followed] = reply.toString().split(' ');
    const bytes = BYTES_PER_LOG + Number(size);
    const pinned = kind === 'feed' && state === 'open' && followed === '1' && !this.#closed;
    const entry = { owner, id, stamp: Number(stamp), version, bytes, ttlMs, pinned };
    // An open log with one writer expires far ahead, so it is reported only now and then. Any
    // other's expiry moves with each write.
    if (kind !== 'feed' && state === 'open') this.#weighOpen(name, entry, kind === 'bytes', chunks);
    else this.ledger.note(entry);
    this.#planReview(name, Number(last), Number(size) > maxBytes, pinned);
    return { state: state as LogPage['state'], last: Number(last), followed: followed === '1' };
  }

  /** Tells a log's followers of a page, and stores nothing. They fetch what they fail to hear. */
  announce({ owner, id }: LogName, page: LogPage, after: number): void {
    const { link } = this;
    const values = [JSON.stringify(newsOf(page, after))];
    const operation = { name: 'announce', keys: [`${LOG_PREFIX}:${id}`], parameters: [], values };
    // It is short, and must not wait behind large values while later messages overtake it.
    link.enqueue(link.shardOf(owner), operation).catch(() => {});
  }

  /** Unpins the feeds that were pinned from here, since nobody else would. */
  async close(): Promise<void> {
    this.#closed = true;
    await inSlices([...this.#reviews.values()], (review) => this.#review(review));
  }

  /** Reports a log that has grown. An answer is pinned, as far as `pinLimitsOf` allows. */
  #weighOpen(name: LogName, entry: Entry, isAnswer: boolean, chunks: Buffer[]): void {
    const at = performance.now();
    const before = this.#weighed.get(name);
    if (before && at - before.at < REWEIGH_MS) {
      // Eviction may have emptied the log meanwhile, so its size does not show its growth.
      for (const { length } of chunks) before.added += length + BYTES_PER_EVENT;
      if (before.added < UNCOUNTED_BYTES) return;
    }
    this.#weighed.set(name, { at, added: 0 });
    this.ledger.note({ ...entry, ttlMs: MAX_OUTAGE_MS, pinned: isAnswer });
  }

  /** With no further write, a burst still has to be trimmed, and a feed may lose its followers. */
  #planReview(name: LogName, last: number, isBursting: boolean, pinned: boolean): void {
    const planned = this.#reviews.get(name.id);
    if (planned) planned.last = last;
    if (this.#closed || !(isBursting || pinned)) return;
    const ms = isBursting ? BURST_MS : FOLLOWED_MS;
    if (planned && planned.ms <= ms) return;
    clearTimeout(planned?.timer);
    const timer = setTimeout(() => void this.#review(review), ms).unref();
    const review: Review = { name, last, ms, timer };
    this.#reviews.set(name.id, review);
  }

  async #review({ name, last, timer }: Review): Promise<void> {
    const { link } = this;
    const { owner, id } = name;
    clearTimeout(timer);
    this.#reviews.delete(id);
    const reply = await link
      .run<Reviewed>(link.shardOf(owner), 'reviewLog', logKeys(id), [last])
      .catch(() => {});
    // A write has come meanwhile, and planned the next review.
    if (this.#reviews.has(id)) return;
    // While Redis gives no answer, it is asked again as soon as for a burst.
    if (reply === undefined) return this.#planReview(name, last, true, false);
    if (!Array.isArray(reply)) return;
    const [stamp = 0, , size = 0, ttlMs = 0, isBursting, inUse] = reply.map(Number);
    const [version, bytes] = [String(reply[1]), BYTES_PER_LOG + size];
    const pinned = inUse === 1 && !this.#closed;
    this.ledger.note({ owner, id, stamp, version, bytes, ttlMs, pinned });
    this.#planReview(name, last, isBursting === 1, pinned);
  }
}
