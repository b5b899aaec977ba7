import type { Upgrade } from './upgrade.js';

/**
 * Storage for a registry: a few atomic operations and no policy. What a request needs is one
 * round trip on a remote store, and rejects with `StoreUnavailableError` when that fails or is late.
 * A rejected operation may take effect until the deadline of its last attempt, which on Redis is at
 * most 5 s plus `timeoutMs` after the first was sent. It is rejected as late only after that
 * deadline. Operations that are not awaited in turn may take effect in either order.
 *
 * An owner is whose data or budget something is. A share is one part's records, with a size of its
 * own. The heaviest owner is the one that holds most of a share, and is the first to lose an entry.
 * A feed is a log that any instance may append to.
 *
 * `now` is the registry's clock. A remote store times expiry by its own clock instead, since
 * instances disagree, and reports instants relative to `now`.
 */
export interface Store {
  /** Whether other processes see this state, so that a holder can die while it lives on. */
  readonly shared: boolean;
  readonly counters: Counters;
  readonly logs: Logs;
  /** Opens a share. The first call for a name sets its limits. */
  records(name: string, limits: ShareLimits): Records;
  /**
   * Deletes the owner's records and logs of that session in every share, or with no session all of
   * them. Given a tenant, it spares those that were stored under another.
   */
  dropSession(owner: string, session: string | undefined, tenant?: string): Promise<void>;
  /**
   * Delivers at most once, in order, to the channel's current subscribers, the sender's own
   * included. An instance with no subscriber to the channel is sent nothing.
   */
  publish(channel: string, message: string): Promise<void>;
  /**
   * Returns at once, and keeps the subscription alive across outages until it is cancelled. What
   * is published during one is lost. A listener that throws is reported, and disturbs nothing.
   */
  subscribe(channel: string, listener: (message: string) => void): Subscription;
  clear(): Promise<void>;
  close(): Promise<void>;
  /** Calls back when a remote store is lost, and when it answers again. */
  watchOutages?(listener: (state: 'lost' | 'regained') => void): void;
  /** Undefined once the store holds nothing in an earlier format. */
  readonly upgrade?: Upgrade | undefined;
}

export interface Subscription {
  /** Settles, and never rejects, once messages flow or the first attempt has failed. */
  readonly ready: Promise<void>;
  cancel(): void;
}

/** With both limits, each record weighs at least `maxBytes / maxEntries`, so one total keeps both. */
export type ShareLimits = (
  { maxEntries: number; maxBytes?: number } | { maxEntries?: number; maxBytes: number }
) & {
  /** Records with no principal always give way first, and never displace a principal's. */
  principalsFirst?: boolean;
};

export interface Usage {
  entries: number;
  bytes: number;
}

/**
 * Expiring records of named fields. When a share is full, its heaviest owner loses the record that
 * it wrote least recently. A remote store counts a write about 100 ms later: it evicts that much
 * later, and `list` and `usage` see another instance's writes that much later.
 */
export interface Records {
  read(owner: string, key: string, now: number): Promise<Fields | undefined>;
  write(owner: string, key: string, change: Change, now: number): Promise<Written>;
  /** Resolves to whether a record was deleted. */
  delete(owner: string, key: string, now: number, when?: FieldIs): Promise<boolean>;
  /** Up to `limit` live records, of one owner or of all, in no order. Too slow for a request path. */
  list(owner: string | undefined, limit: number, now: number): Promise<Listed[]>;
  usage(now: number): Promise<Usage>;
}

/** Never mutated once stored. A field name that holds a caller's text needs a fixed prefix. */
export type Fields = Readonly<Record<string, string | number | Buffer>>;

export interface FieldIs {
  field: string;
  is: string | number;
}

/** Applied in this order: `replace`, `remove`, `set`, `add`. Creates the record if need be. */
export interface Change {
  when?: 'absent' | 'present' | FieldIs;
  /** Starts from no fields. */
  replace?: boolean;
  remove?: readonly string[];
  set?: Fields;
  /** Adds to integer fields, which start at 0. */
  add?: Readonly<Record<string, number>>;
  /** The record expires this long after the write, which also makes it its owner's newest. */
  ttlMs: number;
  /** Keeps the record from eviction, though not from expiry, until the next write. */
  pinned?: boolean;
  /** What `dropSession` finds it by. Both are read only when the record is created. */
  session?: string | undefined;
  tenant?: string | undefined;
  /**
   * The most records that the session may keep in this share. Past it, the earliest created are
   * evicted, unless they are pinned. A remote store takes those that expire first.
   */
  maxPerSession?: number;
}

export type Written =
  | { outcome: 'written'; fields: Fields }
  /** `when` did not hold. These are the fields as they stand. */
  | { outcome: 'unmet'; fields: Fields | undefined }
  /** Eviction cannot make room. Nothing has changed. */
  | { outcome: 'full' };

export interface Listed {
  owner: string;
  key: string;
  fields: Fields;
}

/**
 * Fixed-window counters. A window starts when something is first spent, and nothing extends it. A
 * ceiling is a second counter that several of an owner's counters share, such as a user's over all
 * their agents. A quota is a counter for a calendar period, which must outlast a flood of others.
 */
export interface Counters {
  /**
   * Adds the cost to the counter and to its ceiling if it fits both, and otherwise to neither. With
   * no room for a new counter, the memory store evicts, and a remote store rejects so that the
   * caller counts by itself. It still charges a ceiling that it holds.
   */
  charge(charge: Charge, now: number): Promise<Tally>;
  /** Takes an amount back from the windows that a charge went to, if they are still open. */
  refund(charge: Charge, windows: Tally['windows'], amount: number): Promise<void>;
  /** Deletes a session's counters, never a ceiling. No owner means any without a principal. */
  dropSession(owner: string | undefined, session: string): Promise<void>;
  /** Deletes those of the owner's counters and ceilings that match. Too slow for a request path. */
  drop(owner: string, matches: (counter: CounterName) => boolean): Promise<void>;
  usage(now: number): Promise<Usage>;
}

/** Names a counter among its owner's. A key must start with a letter. A ceiling has no session. */
export interface CounterName {
  session: string | undefined;
  key: string;
}

export interface Charge extends CounterName {
  /** Whose budget it is: a principal's owner name, or an address. */
  owner: string;
  /** A whole number. A cost of 0 opens no window, and so only looks. */
  cost: number;
  limit: number;
  windowMs: number;
  ceiling: { key: string; limit: number } | undefined;
  /**
   * The ceiling, or the counter if there is none, is a quota. Quotas have room of their own, which
   * nothing else can fill and from which none is evicted. Past it, one is like any other counter.
   */
  quota?: boolean;
}

export interface Tally {
  /** What the counter has spent, with this call's cost even if it was refused. */
  count: number;
  /** How many earlier calls in this window the counter's own limit has refused. */
  refusals: number;
  resetAt: number;
  /** What the ceiling has spent. With no window open, these are 0 and `now + windowMs`. */
  ceilingCount: number;
  ceilingResetAt: number;
  /** The cost did not fit the ceiling. */
  overCeiling: boolean;
  /** Numbers that tell these two windows from all later ones. 0 where none is open. */
  windows: [counter: number, ceiling: number];
}

/**
 * Ordered, expiring logs. A reader is only a cursor, so it can be on any instance and costs the log
 * nothing. All logs draw on one byte budget, in which the heaviest owner loses the log that it
 * wrote least recently.
 */
export interface Logs {
  /** Names a log, which need not exist. It costs nothing until it is used. */
  at(owner: string, key: string, now: () => number): Log;
  usage(now: number): Promise<Usage>;
}

export interface Log {
  /** Creates the log, or joins a feed. A `bytes` or `events` key must not be opened twice. */
  open(terms: LogTerms): LogWriter;
  /**
   * What follows the cursor: about `PAGE_BYTES` at most, or one event of any size. It never waits
   * for more. Undefined if there is no such log. `Infinity` asks for the figures alone.
   */
  read(after: number): Promise<LogPage | undefined>;
  /**
   * Calls back whenever the log may have changed, other than by expiring, until the returned function
   * is called. A remote store also calls back after a second of silence, in case a message was lost.
   */
  watch(wake: () => void): () => void;
  /** Its writer is then `broken`, unless the log is a feed, which begins again. */
  delete(): Promise<void>;
}

export const PAGE_BYTES = 64 * 1024;

export interface LogTerms {
  /**
   * - `bytes` has one writer. A cursor counts bytes, and the log breaks past `maxBytes`.
   * - `events` has one writer. A cursor counts appends, and the oldest leave past `maxBytes`, though
   *   never the newest. While it is open, a full store trims it, even of a large newest event.
   * - `feed` is like `events`, but any instance may append, and the store sets the order.
   *
   * A log with one writer is read at once in that writer's process, even with the store down.
   * Elsewhere `last` may be 2 s behind, though a watcher soon gets the rest. If a read finds the
   * writer's lease expired, and the writer stays silent for 5 s more, the log reads as broken.
   */
  kind: 'bytes' | 'events' | 'feed';
  maxBytes: number;
  /** How long it is kept after its end. A feed is kept this long after its latest write. */
  ttlMs: number;
  /** What `dropSession` finds it by. */
  session?: string | undefined;
  tenant?: string | undefined;
}

/**
 * A remote store writes behind, and repeats what an outage held up, with nothing lost, doubled or
 * reordered. That goes on after a promise here has rejected. Events that find no room to wait are a gap.
 */
export interface LogWriter {
  /** The log was aborted, evicted or deleted, or it passed its `maxBytes`. */
  readonly broken: boolean;
  /** Takes a copy. Does nothing once the log has ended or broken. */
  append(chunk: string | Uint8Array): void;
  /** Resolves once every instance can read the log, and all that has been appended here. */
  flush(): Promise<void>;
  /** Readers see the end once it is stored, or once the store has failed to answer. */
  end(): Promise<void>;
  /** Breaks an open log off. What it held may be dropped. */
  abort(): Promise<void>;
}

export interface LogPage {
  /** Twelve URL-safe characters that tell this log from an earlier one under its key. */
  epoch: string;
  state: 'open' | 'ended' | 'broken';
  /** The cursor at the oldest that is still held. It is 0 until something has been trimmed. */
  first: number;
  /** The cursor at the end of the log so far. */
  last: number;
  /** Whole events, or bytes cut anywhere. They start at `after` or `first`, whichever is later. */
  chunks: Buffer[];
  /** The cursor at the end of `chunks`. With no chunks it may be before `after`, so keep yours. */
  next: number;
}

export class StoreUnavailableError extends Error {
  override readonly name = 'StoreUnavailableError';
  readonly code = 'store_unavailable';
}
