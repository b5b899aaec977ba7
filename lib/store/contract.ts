import type { Awaitable } from '../awaitable.js';

/**
 * Storage for a registry: a few atomic operations and no policy. Each operation is one round
 * trip on a remote store, and rejects with `StoreUnavailableError` when that fails or is late.
 * One that was rejected may still have taken effect, though not after its time was up. Operations
 * that are not awaited in turn may take effect in either order.
 *
 * `now` is the registry's clock. A remote store times expiry by its own clock instead, since
 * instances disagree, and reports instants relative to `now`.
 */
export interface Store {
  /** Whether other processes see this state, so that a holder can die while it lives on. */
  readonly shared: boolean;
  readonly counters: Counters;
  /** Opens a share. The first call for a name sets its limits. */
  records(name: string, limits: ShareLimits): Records;
  /** Deletes the owner's records of that session, in every share. */
  dropSession(owner: string, session: string): Awaitable<void>;
  /** Delivers at most once, in order, to the current subscribers, the sender's own included. */
  publish(channel: string, message: string): Awaitable<void>;
  /**
   * Returns at once, and keeps the subscription alive across outages until it is cancelled. What
   * is published during one is lost. A listener that throws is reported, and disturbs nothing.
   */
  subscribe(channel: string, listener: (message: string) => void): Subscription;
  clear(): Awaitable<void>;
  close(): Awaitable<void>;
}

export interface Subscription {
  /** Settles, and never rejects, once messages flow or the first attempt has failed. */
  readonly ready: Awaitable<void>;
  cancel(): void;
}

export type ShareLimits = ({ maxEntries: number } | { maxBytes: number }) & {
  /** Records with no principal always give way first, and never displace a principal's. */
  principalsFirst?: boolean;
};

export interface Usage {
  entries: number;
  bytes: number;
}

/**
 * Expiring records of named fields. When a share is full, its heaviest owner loses the record that
 * it wrote least recently. A Redis Cluster applies the limits to each shard of owners.
 */
export interface Records {
  read(owner: string, key: string, now: number): Awaitable<Fields | undefined>;
  write(owner: string, key: string, change: Change, now: number): Awaitable<Written>;
  /** Resolves to whether a record was deleted. */
  delete(owner: string, key: string, now: number, when?: FieldIs): Awaitable<boolean>;
  /** Up to `limit` live records, of one owner or of all, in no order. Too slow for a request path. */
  list(owner: string | undefined, limit: number, now: number): Awaitable<Listed[]>;
  usage(now: number): Awaitable<Usage>;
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
  /** The session that `dropSession` finds it by. Read only when the record is created. */
  session?: string | undefined;
  /** Evicts that session's earliest created records in this share, unless pinned, past this. */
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

/** Fixed-window counters. A window starts at its first charge, and nothing extends it. */
export interface Counters {
  /**
   * If the ceiling is spent, changes nothing. Otherwise adds one to the counter and, if that
   * leaves it within `limit`, one to the ceiling. With no room for a new counter, the memory store
   * evicts, and a remote store rejects so that the caller counts by itself.
   */
  charge(charge: Charge, now: number): Awaitable<Tally>;
  /** Deletes a session's counters, never a ceiling. No holder means any without a principal. */
  dropSession(holder: string | undefined, session: string): Awaitable<void>;
  usage(now: number): Awaitable<Usage>;
}

export interface Charge {
  /** Whose budget it is: a principal's owner name, or an address. */
  holder: string;
  /**
   * `session` and `key` together name the counter among the holder's. Keys start with a letter,
   * and no counter has the key of a ceiling.
   */
  session: string | undefined;
  key: string;
  limit: number;
  windowMs: number;
  ceiling: { key: string; limit: number } | undefined;
}

export interface Tally {
  /** Includes this call, even where the ceiling kept it from being stored. */
  count: number;
  resetAt: number;
  /** With no ceiling window open, these are 0 and `now + windowMs`. */
  ceilingCount: number;
  ceilingResetAt: number;
  /** The ceiling was spent before this call. */
  overCeiling: boolean;
}

export class StoreUnavailableError extends Error {
  override readonly name = 'StoreUnavailableError';
  readonly code = 'store_unavailable';
}
