import { isUtf8 } from 'node:buffer';
import type { LogPage, LogTerms } from '../contract.js';
import { BYTES_PER_LOG, type MemoryLogs } from '../memory/logs.js';
import { headOf, newVersion, wholeTtl } from './encoding.js';
import { LOGS, sessionIndex } from './items.js';
import type { Ledger } from './ledger.js';
import type { Link } from './link.js';
import { SMALL_BYTES } from './lua/bulk.js';

/** An open log is weighed again once it has changed by this much, or after this long. */
const REWEIGH_BYTES = 4096;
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
  /** How many events before it were trimmed while they waited to be sent. */
  skipped: number;
  /** Where it belongs in a log with one writer. */
  from?: number;
  /** Tells it from this instance's other pieces for a shared log. */
  number?: number;
}

export interface Receipt {
  state: LogPage['state'];
  last: number;
  /** Another instance has read the log lately. */
  followed: boolean;
}

type Reply = [stamp: number, epoch: Buffer, state: Buffer, ...figures: number[]];

/** Writes pieces of logs to Redis, and keeps the ledger informed. */
export class LogSender {
  readonly instanceId = newVersion();
  readonly #weighed = new WeakMap<LogName, { size: number; at: number }>();

  constructor(
    private readonly link: Link,
    private readonly ledger: Ledger,
    private readonly copies: MemoryLogs,
  ) {}

  /** Resolves to undefined if the log has been removed. */
  async send(name: LogName, terms: LogTerms, piece: Piece): Promise<Receipt | undefined> {
    const { owner, id } = name;
    const { kind, session } = terms;
    const { epoch, chunks } = piece;
    const bytes = chunks.reduce((sum, { length }) => sum + length, 0);
    const names = [`${LOGS}:${id}`, `${LOGS}:${id}:content`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const described = {
      state: piece.state,
      skipped: piece.skipped,
      from: piece.from,
      number: piece.number,
      kind,
      head: headOf(epoch, 'L', terms),
      count: chunks.length,
      isShortText: bytes <= SMALL_BYTES && chunks.every((chunk) => isUtf8(chunk)),
      writer: this.instanceId,
      maxBytes: this.copies.limitOf(terms),
      ttlMs: wholeTtl(terms.ttlMs),
      inSession: session !== undefined,
    };
    const shard = this.link.shardOf(owner);
    const reply = await this.link.run<Reply | 0>(shard, 'writeLog', names, [described], chunks);
    if (!Array.isArray(reply)) return undefined;

    const [stamp, version, state, ...figures] = reply;
    const [last = 0, size = 0, ttlMs = 0, followed] = figures.map(Number);
    const receipt = { state: String(state) as LogPage['state'], last, followed: followed === 1 };
    // The expiry of any other log moves with each write, and the ledger must follow it.
    const expiryIsFar = kind !== 'shared' && receipt.state === 'open';
    if (!expiryIsFar || this.#needsWeighing(name, size)) {
      const entry = { owner, id, stamp: Number(stamp), version: String(version), ttlMs };
      const weight = BYTES_PER_LOG + size;
      // Among many finished answers, one that is still being written would be the heaviest.
      const pinned = expiryIsFar && kind === 'bytes' && this.ledger.mayPin(weight);
      this.ledger.note({ ...entry, bytes: weight, pinned });
    }
    return receipt;
  }

  #needsWeighing(name: LogName, size: number): boolean {
    const at = performance.now();
    const last = this.#weighed.get(name);
    if (last && Math.abs(size - last.size) < REWEIGH_BYTES && at - last.at < REWEIGH_MS)
      return false;
    this.#weighed.set(name, { size, at });
    return true;
  }
}
