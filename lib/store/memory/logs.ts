import { randomUUID } from 'node:crypto';
import {
  type Log,
  type LogPage,
  type Logs,
  type LogTerms,
  type LogWriter,
  type Usage,
} from '../contract.js';
import { isDropped, keyWithin } from '../owner.js';
import { pinLimitsOf } from '../sizes.js';
import { Entry } from './holding.js';
import { Bytes, Events, type LogContent, MAX_BURST_BYTES, UNCOUNTED_BYTES } from './log-content.js';
import { Share } from './share.js';

/** What a log costs on the heap, apart from its content. */
export const BYTES_PER_LOG = 800;

/** A log in this process that a remote store is writing behind. */
export interface LogCopy extends Pick<LogWriter, 'broken' | 'append' | 'end' | 'abort'> {
  readonly epoch: string;
  read(after: number): LogPage;
  /** Events from this cursor on have not been stored yet, and are trimmed only as a last resort. */
  keepFrom(cursor: number): void;
  drop(): void;
}

interface StoredLog {
  readonly id: string;
  readonly owner: string;
  readonly epoch: string;
  terms: LogTerms;
  readonly now: () => number;
  state: LogPage['state'];
  content: LogContent;
  /** Undefined while it is outside the budget: an open log of events that eviction has trimmed. */
  entry: BudgetEntry | undefined;
  trimScheduled: boolean;
  keptFrom: number;
}

class BudgetEntry extends Entry {
  readonly lastResort = false;

  constructor(
    readonly log: StoredLog,
    readonly weight: number,
    readonly pinned: boolean,
    expiresAt: number,
  ) {
    super(log.id, expiresAt);
  }
}

/** A class, since a getter in an object literal makes a slow object that V8 keeps for long. */
class Breakable {
  constructor(private readonly log: StoredLog | undefined) {}

  get broken(): boolean {
    return this.log?.state === 'broken';
  }
}

export class MemoryLogs implements Logs {
  readonly #logs = new Map<string, StoredLog>();
  readonly #watchers = new Map<string, Set<() => void>>();
  /** Open logs that eviction has trimmed, and which are outside the budget until they grow. */
  readonly #trimmed = new Set<StoredLog>();
  readonly #budget: Share<BudgetEntry>;
  #latestRead: (Omit<LogPage, 'state' | 'first'> & { from: number }) | undefined;

  constructor(private readonly maxBytes: number) {
    this.#budget = new Share({ limit: maxBytes, onRemove: ({ log }) => this.#evict(log) });
  }

  at(owner: string, key: string, now: () => number): Log {
    const id = keyWithin(owner, key);
    return {
      open: (terms) => this.#writerOf(() => this.#findOrCreate(id, owner, terms, now), terms),
      read: async (after) => {
        const log = this.#find(id, now());
        return log && this.#pageOf(log, after);
      },
      watch: (wake) => this.#watch(id, wake),
      delete: async () => this.#drop(this.#logs.get(id)),
    };
  }

  openCopy(owner: string, key: string, terms: LogTerms, now: () => number): LogCopy {
    const log = this.#findOrCreate(keyWithin(owner, key), owner, terms, now);
    log.keptFrom = 0;
    return Object.assign(
      this.#writerOf(() => log, terms),
      {
        epoch: log.epoch,
        read: (after: number) => this.#pageOf(log, after),
        keepFrom: (cursor: number) => {
          log.keptFrom = cursor;
          if (log.content instanceof Events) this.#trim(log, log.content);
        },
        drop: () => this.#drop(log),
      },
    );
  }

  async usage(now: number): Promise<Usage> {
    this.#budget.reclaimAll(now);
    let bytes = 0;
    for (const { content } of this.#logs.values()) bytes += BYTES_PER_LOG + content.size;
    return { entries: this.#logs.size, bytes };
  }

  dropSession(owner: string, session: string | undefined, tenant: string | undefined): void {
    const weighed = Array.from(this.#budget.holdingOf(owner) ?? [], ({ log }) => log);
    for (const log of [...weighed, ...this.#trimmed]) {
      const held = { owner: log.owner, session: log.terms.session, tenant: log.terms.tenant };
      if (isDropped(held, { owner, session, tenant })) this.#drop(log);
    }
  }

  /** A log's limit, which is never more than the whole budget. */
  limitOf(terms: LogTerms): number {
    return Math.min(terms.maxBytes, this.maxBytes - BYTES_PER_LOG);
  }

  clear(): void {
    for (const log of this.#logs.values()) this.#drop(log);
  }

  /** A feed is looked up for each write, since it may have expired and must begin again. */
  #writerOf(findOrCreate: () => StoredLog, { kind }: LogTerms): LogWriter {
    const own = kind === 'feed' ? undefined : findOrCreate();
    const current = () => own ?? findOrCreate();
    return Object.assign(new Breakable(own), {
      append: (chunk: string | Uint8Array) => this.#append(current(), chunk),
      flush: async () => void current(),
      end: async () => this.#finish(current(), 'ended'),
      abort: async () => this.#finish(current(), 'broken'),
    });
  }

  #find(id: string, now: number): StoredLog | undefined {
    this.#budget.unexpired(this.#logs.get(id)?.entry, now);
    return this.#logs.get(id);
  }

  #findOrCreate(id: string, owner: string, terms: LogTerms, now: () => number): StoredLog {
    const found = this.#find(id, now());
    if (found) {
      found.terms = { ...found.terms, maxBytes: terms.maxBytes, ttlMs: terms.ttlMs };
      return found;
    }
    const log: StoredLog = {
      id,
      owner,
      epoch: randomUUID().slice(-12),
      terms,
      now,
      state: 'open',
      content: terms.kind === 'bytes' ? new Bytes() : new Events(),
      entry: undefined,
      trimScheduled: false,
      keptFrom: Infinity,
    };
    this.#logs.set(id, log);
    this.#account(log);
    return log;
  }

  /** Readers that are woken together ask for the same page, and share one copy of its chunks. */
  #pageOf({ epoch, state, content }: StoredLog, after: number): LogPage {
    const { first, last } = content;
    const from = Math.min(Math.max(after, first), last);
    if (from === last) return { epoch, state, first, last, chunks: [], next: last };
    let read = this.#latestRead;
    if (read?.epoch !== epoch || read.from !== from || read.last !== last) {
      read = this.#latestRead = { epoch, from, last, ...content.read(from) };
    }
    return { epoch, state, first, last, chunks: read.chunks, next: read.next };
  }

  #append(log: StoredLog, chunk: string | Uint8Array): void {
    if (log.state !== 'open') return;
    const { content, terms } = log;
    if (terms.kind === 'bytes' && content.last + Buffer.byteLength(chunk) > this.limitOf(terms)) {
      return this.#finish(log, 'broken');
    }
    const sizeBefore = content.size;
    content.append(chunk);
    if (content instanceof Events) this.#trim(log, content);
    if (content instanceof Events || content.size > sizeBefore) this.#account(log);
    this.#wake(log.id);
  }

  #trim(log: StoredLog, events: Events): void {
    const maxBytes = this.limitOf(log.terms);
    const watched = this.#watchers.has(log.id);
    events.trim(maxBytes + MAX_BURST_BYTES);
    if (!watched) events.trim(maxBytes, log.keptFrom);
    if (!watched || log.trimScheduled || events.size <= maxBytes) return;
    log.trimScheduled = true;
    setImmediate(() => {
      log.trimScheduled = false;
      events.trim(maxBytes, log.keptFrom);
      if (log.entry) this.#account(log);
      this.#wake(log.id);
    });
  }

  #finish(log: StoredLog, state: 'ended' | 'broken'): void {
    if (log.state !== 'open') return;
    // A log that has lost its last event must not read as ended.
    if (log.content.first > 0 && log.content.size === 0) return this.#drop(log);
    log.state = state;
    if (state === 'broken') empty(log);
    this.#account(log);
    this.#wake(log.id);
  }

  /** Enters it in the budget as its owner's newest, at its present size. That may evict any log. */
  #account(log: StoredLog, expiresAt?: number): void {
    const { owner, terms, state, content, entry } = log;
    const now = log.now();
    expiresAt ??= state !== 'open' || terms.kind === 'feed' ? now + terms.ttlMs : Infinity;
    // A burst is about to be trimmed, and nobody else should lose a log to it.
    const size = log.trimScheduled ? Math.min(content.size, this.limitOf(terms)) : content.size;
    const weight = BYTES_PER_LOG + size;
    const pinned = this.#inUse(log) && this.#mayPin(log, weight);
    this.#trimmed.delete(log);
    log.entry = new BudgetEntry(log, weight, pinned, expiresAt);
    // Its readers have yet to be given what was just written.
    this.#budget.grow(owner, entry, log.entry, now, this.#watchers.has(log.id));
  }

  /** Whether eviction would cut somebody off. An open log of events is only trimmed. */
  #inUse({ id, state, terms: { kind } }: StoredLog): boolean {
    return state === 'open' && (kind === 'bytes' || (kind === 'feed' && this.#watchers.has(id)));
  }

  #mayPin({ owner, entry }: StoredLog, weight: number): boolean {
    const growth = weight - (entry?.pinned ? entry.weight : 0);
    const own = this.#budget.holdingOf(owner)?.pinnedWeight ?? 0;
    const { each, all } = pinLimitsOf(this.maxBytes);
    return own + growth <= each && this.#budget.pinnedWeight + growth <= all;
  }

  #evict(log: StoredLog): void {
    log.entry = undefined;
    const { state, terms, content } = log;
    if (state !== 'open' || terms.kind !== 'events') return this.#drop(log);
    const events = content as Events;
    events.trim(0);
    // Its newest event would stay outside the budget, which only a small one may.
    if (events.size > UNCOUNTED_BYTES) events.dropOldest();
    this.#trimmed.add(log);
  }

  #drop(log: StoredLog | undefined): void {
    if (!log) return;
    log.state = 'broken';
    // The budget then calls `#evict`, which comes back here with no entry.
    if (log.entry) return this.#budget.remove(log.entry);
    // Its writer may be held for long after this, and must not keep the content alive.
    empty(log);
    this.#trimmed.delete(log);
    if (this.#logs.get(log.id) === log) this.#logs.delete(log.id);
    this.#wake(log.id);
  }

  #watch(id: string, wake: () => void): () => void {
    const watchers = this.#watchers.get(id) ?? new Set();
    this.#watchers.set(id, watchers.add(wake));
    if (watchers.size === 1) this.#reviewUse(id);
    return () => {
      if (!watchers.delete(wake) || watchers.size > 0) return;
      this.#watchers.delete(id);
      this.#reviewUse(id);
    };
  }

  #reviewUse(id: string): void {
    const log = this.#logs.get(id);
    if (log?.entry && log.terms.kind === 'feed') this.#account(log, log.entry.expiresAt);
  }

  #wake(id: string): void {
    for (const wake of this.#watchers.get(id) ?? []) wake();
  }
}

function empty(log: StoredLog): void {
  if (log.content instanceof Bytes) log.content.discard();
  log.content = new Bytes();
}
