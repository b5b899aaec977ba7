import type { LogPage, LogTerms } from '../contract.js';
import { BYTES_PER_LOG, type MemoryLogs } from '../memory/logs.js';
import { headOf, newVersion, wholeTtl } from './encoding.js';
import { LOGS, sessionIndex } from './items.js';
import type { Ledger } from './ledger.js';
import type { Link } from './link.js';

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

  constructor(
    private readonly link: Link,
    private readonly ledger: Ledger,
    private readonly copies: MemoryLogs,
  ) {}

  /** Resolves to undefined if the log has been removed. */
  async send({ owner, id }: LogName, terms: LogTerms, piece: Piece): Promise<Receipt | undefined> {
    const { kind, session } = terms;
    const { epoch, chunks, ...place } = piece;
    const names = [`${LOGS}:${id}`, `${LOGS}:${id}:content`];
    if (session !== undefined) names.push(sessionIndex(owner, session));
    const described = {
      ...place,
      kind,
      head: headOf(epoch, 'L', terms),
      count: chunks.length,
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
    const entry = { owner, id, stamp: Number(stamp), version: String(version), ttlMs };
    this.ledger.note({ ...entry, bytes: BYTES_PER_LOG + size, pinned: false });
    return { state: String(state) as LogPage['state'], last, followed: followed === 1 };
  }
}
