import { randomBytes } from 'node:crypto';
import type { Log, LogPage, Logs, LogTerms, LogWriter, Usage } from '../contract.js';
import { reaches } from '../owner.js';
import { Entry } from './holding.js';
import { Bytes, Events, type LogContent } from './log-content.js';
import { Share } from './share.js';

/** What a log costs on the heap, apart from its content. */
const BYTES_PER_LOG = 800;
/** Events sent in one go may pass `maxBytes` by this much, until their readers have had a turn. */
const MAX_BURST_BYTES = 16 * 2 ** 20;

interface StoredLog {
  readonly id: string;
  readonly owner: string;
  readonly epoch: string;
  readonly terms: LogTerms;
  readonly now: () => number;
  state: LogPage['state'];
  content: LogContent;
  /** Undefined while it is outside the budget: an open call's stream that has been trimmed. */
  entry: BudgetEntry | undefined;
  trimming: boolean;
}

class BudgetEntry extends Entry {
  readonly pinned = false;
  readonly lastResort = false;

  constructor(
    readonly log: StoredLog,
    readonly weight: number,
    expiresAt: number,
  ) {
    super(log.id, expiresAt);
  }
}

export class MemoryLogs implements Logs {
  readonly #logs = new Map<string, StoredLog>();
  readonly #watchers = new Map<string, Set<() => void>>();
  readonly #budget: Share<BudgetEntry>;

  constructor(private readonly maxBytes: number) {
    this.#budget = new Share({ limit: maxBytes, onRemove: ({ log }) => this.#evict(log) });
  }

  at(owner: string, key: string, now: () => number): Log {
    const id = `${owner.length}:${owner}${key}`;
    return {
      open: (terms) => this.#writerOf(() => this.#findOrCreate(id, owner, terms, now), terms),
      read: async (after) => pageOf(this.#find(id, now()), after),
      watch: (wake) => this.#watch(id, wake),
      delete: async () => this.#drop(this.#logs.get(id)),
    };
  }

  async usage(now: number): Promise<Usage> {
    this.#budget.reclaimAll(now);
    let bytes = 0;
    for (const { content } of this.#logs.values()) bytes += BYTES_PER_LOG + content.size;
    return { entries: this.#logs.size, bytes };
  }

  dropSession(owner: string, session: string, tenant: string | undefined): void {
    for (const { log } of this.#budget.holdingOf(owner) ?? []) {
      if (log.terms.session === session && reaches(tenant, log.terms.tenant)) this.#drop(log);
    }
  }

  clear(): void {
    for (const log of this.#logs.values()) this.#drop(log);
  }

  /** A shared log is looked up for each write, since it may have expired and must begin again. */
  #writerOf(findOrCreate: () => StoredLog, { kind }: LogTerms): LogWriter {
    const own = kind === 'shared' ? undefined : findOrCreate();
    const current = () => own ?? findOrCreate();
    return {
      get broken() {
        return own?.state === 'broken';
      },
      append: (chunk) => this.#append(current(), chunk),
      flush: async () => void current(),
      end: async () => this.#finish(current(), 'ended'),
      abort: async () => this.#finish(current(), 'broken'),
    };
  }

  #find(id: string, now: number): StoredLog | undefined {
    this.#budget.unexpired(this.#logs.get(id)?.entry, now);
    return this.#logs.get(id);
  }

  #findOrCreate(id: string, owner: string, terms: LogTerms, now: () => number): StoredLog {
    const found = this.#find(id, now());
    if (found) return found;
    const log: StoredLog = {
      id,
      owner,
      epoch: randomBytes(9).toString('base64url'),
      terms,
      now,
      state: 'open',
      content: terms.kind === 'bytes' ? new Bytes() : new Events(),
      entry: undefined,
      trimming: false,
    };
    this.#logs.set(id, log);
    this.#weigh(log);
    return log;
  }

  #append(log: StoredLog, chunk: string | Uint8Array): void {
    if (log.state !== 'open') return;
    const { content, terms } = log;
    const maxBytes = Math.min(terms.maxBytes, this.maxBytes - BYTES_PER_LOG);
    if (terms.kind === 'bytes' && content.last + Buffer.byteLength(chunk) > maxBytes) {
      return this.#finish(log, 'broken');
    }
    const sizeBefore = content.size;
    content.append(chunk);
    if (content instanceof Events) this.#trim(log, content, maxBytes);
    if (content instanceof Events || content.size > sizeBefore) this.#weigh(log);
    this.#wake(log.id);
  }

  #trim(log: StoredLog, events: Events, maxBytes: number): void {
    const watched = this.#watchers.has(log.id);
    events.trim(watched ? maxBytes + MAX_BURST_BYTES : maxBytes);
    if (!watched || log.trimming || events.size <= maxBytes) return;
    log.trimming = true;
    setImmediate(() => {
      log.trimming = false;
      events.trim(maxBytes);
      if (log.entry) this.#weigh(log);
      this.#wake(log.id);
    });
  }

  #finish(log: StoredLog, state: 'ended' | 'broken'): void {
    if (log.state !== 'open') return;
    log.state = state;
    if (state === 'broken') log.content = new Bytes();
    this.#weigh(log);
    this.#wake(log.id);
  }

  /** Makes it its owner's newest, at its present size. Other logs may be evicted for it. */
  #weigh(log: StoredLog): void {
    const { owner, terms, state, content, entry } = log;
    const now = log.now();
    const expires = state !== 'open' || terms.kind === 'shared';
    const weight = BYTES_PER_LOG + content.size;
    log.entry = new BudgetEntry(log, weight, expires ? now + terms.ttlMs : Infinity);
    if (entry) this.#budget.replace(entry, log.entry, now);
    else this.#budget.add(owner, log.entry, now);
  }

  #evict(log: StoredLog): void {
    log.entry = undefined;
    const { state, terms, content } = log;
    if (state === 'open' && terms.kind === 'events') (content as Events).trim(0);
    else this.#drop(log);
  }

  #drop(log: StoredLog | undefined): void {
    if (!log) return;
    log.state = 'broken';
    if (log.entry) return this.#budget.remove(log.entry);
    // Its writer may be held for long after this, and must not keep the content alive.
    log.content = new Bytes();
    this.#logs.delete(log.id);
    this.#wake(log.id);
  }

  #watch(id: string, wake: () => void): () => void {
    const watchers = this.#watchers.get(id) ?? new Set();
    this.#watchers.set(id, watchers.add(wake));
    return () => {
      if (watchers.delete(wake) && watchers.size === 0) this.#watchers.delete(id);
    };
  }

  #wake(id: string): void {
    for (const wake of this.#watchers.get(id) ?? []) wake();
  }
}

function pageOf(log: StoredLog | undefined, after: number): LogPage | undefined {
  if (!log) return undefined;
  const { epoch, state, content } = log;
  const { first, last } = content;
  const { chunks, next } = content.read(Math.min(Math.max(after, first), last));
  return { epoch, state, first, last, chunks, next };
}
