import { inSlices } from '../../in-slices.js';
import type { Log, LogPage, Logs, LogTerms, LogWriter, Subscription, Usage } from '../contract.js';
import { MemoryLogs } from '../memory/logs.js';
import { pinLimitsOf } from '../sizes.js';
import type { Bus } from './bus.js';
import { nameOf } from './encoding.js';
import { Feeds } from './feeds.js';
import { type Items, LOG_PREFIX, logKeys } from './items.js';
import type { Link } from './link.js';
import { LogSender, type LogName } from './log-sender.js';
import { News } from './news.js';
import { OwnLog, TICK_MS } from './own-log.js';

/** Messages only hasten a reader. After this long without one, a poll finds what they have missed. */
const POLL_MS = 1000;
/** While messages come, it still polls this often, so that Redis knows the log to be followed. */
const BUSY_POLL_MS = 3000;
/** How often it looks for logs that are due a poll. */
const POLL_STEP_MS = 200;

type PageReply = [Buffer, Buffer, first: number, last: number, next: number, chunks: Buffer[]];

/** All of this instance's readers of a log that is written elsewhere. */
interface Following {
  watchers: Set<() => void>;
  subscription: Subscription;
  news: News;
  polledAt: number;
  heardAt: number;
}

/** Serves a log from its copy in this process if it is written here, and otherwise from Redis. */
export class RedisLogs implements Logs {
  readonly #copies: MemoryLogs;
  readonly #sender: LogSender;
  readonly #feeds: Feeds;
  /** Logs that are written here, by id, until Redis has all of each. */
  readonly #own = new Map<string, OwnLog>();
  readonly #followed = new Map<string, Following>();
  readonly #reads = new Map<string, Promise<LogPage | undefined>>();
  #poll: NodeJS.Timeout | undefined;
  #hearsNudges = false;
  #ticker: NodeJS.Timeout | undefined;

  constructor(
    private readonly link: Link,
    private readonly bus: Bus,
    private readonly items: Items,
    maxBytes: number,
  ) {
    const ledger = items.ledgerOf(LOG_PREFIX);
    ledger.limits = { maxBytes };
    ledger.pinLimits = pinLimitsOf(maxBytes);
    this.#copies = new MemoryLogs(maxBytes);
    this.#sender = new LogSender(link, ledger, this.#copies);
    this.#feeds = new Feeds(link, this.#sender, maxBytes);
  }

  at(owner: string, key: string, now: () => number): Log {
    const name = { owner, id: nameOf(owner, key) };
    const copy = this.#copies.at(owner, key, now);
    /** A reader that began on the copy finishes on it, and so does not depend on Redis. */
    let held: OwnLog | undefined;
    let watchers = 0;
    let hasRead = false;
    return {
      open: (terms) =>
        terms.kind === 'feed' ? this.#feeds.open(name, terms) : this.#open(name, key, terms, now),
      read: async (after) => {
        const own = this.#own.get(name.id) ?? held;
        if (!own) {
          // Messages may be stale, and only a watcher is woken when they are.
          const news = watchers > 0 ? this.#followed.get(name.id)?.news : undefined;
          const page = news?.pageAfter(after) ?? this.#readFromRedis(news, name, after, hasRead);
          hasRead ||= after < Infinity;
          return page;
        }
        return (await copy.read(after)) ?? (own.retired ? this.#read(name, after, 0) : undefined);
      },
      watch: (wake) => {
        const own = this.#own.get(name.id);
        const stops = [copy.watch(wake), own ? own.hold() : this.#follow(name, wake)];
        held ??= own;
        watchers += 1;
        return () => {
          if (stops.length > 0 && --watchers === 0) held = undefined;
          for (const stop of stops.splice(0)) stop();
        };
      },
      delete: async () => {
        this.#feeds.discard(name.id);
        await Promise.all([copy.delete(), this.#remove(name)]);
      },
    };
  }

  usage(): Promise<Usage> {
    return this.items.ledgerOf(LOG_PREFIX).settle();
  }

  /** Drops what this process holds. The caller removes the same logs from Redis. */
  dropSession(owner: string, session: string | undefined, tenant: string | undefined): void {
    this.#copies.dropSession(owner, session, tenant);
    this.#feeds.dropSession(owner, session, tenant);
  }

  clear(): void {
    this.#copies.clear();
    this.#feeds.clear();
  }

  /** Stores what it can. A log that is still open reads as broken once its lease has run out. */
  async close(): Promise<void> {
    const own = Array.from(this.#own.values(), (log) => log.flush());
    await Promise.allSettled([...own, this.#feeds.flush()]);
    clearInterval(this.#ticker);
    clearInterval(this.#poll);
    await this.#sender.close();
  }

  async #remove({ id }: LogName): Promise<void> {
    const { pieces } = this.#sender;
    // A piece that reached Redis after the removal would begin the log again.
    if (pieces.has(id)) await pieces.settled(id);
    await this.items.remove(LOG_PREFIX, id);
  }

  #open(name: LogName, key: string, terms: LogTerms, now: () => number): LogWriter {
    const copy = this.#copies.openCopy(name.owner, key, terms, now);
    const log = new OwnLog(name, terms, copy, this.#sender, () => {
      if (this.#own.get(name.id) === log) this.#own.delete(name.id);
    });
    this.#own.set(name.id, log);
    if (!this.#hearsNudges) this.#hearNudges();
    if (!this.link.closed) this.#ticker ??= setInterval(() => void this.#tick(), TICK_MS).unref();
    return log;
  }

  /** Redis names a log on this channel when a reader elsewhere wants the rest, or it is removed. */
  #hearNudges(): void {
    this.#hearsNudges = true;
    const { ready } = this.bus.subscribe(`writer:${this.#sender.instanceId}`, (name) => {
      void this.#own.get(name.slice(LOG_PREFIX.length + 1))?.flush();
    });
    // A reader may have asked before the subscription began.
    void ready.then(() => inSlices(this.#own.values(), (log) => void log.flush()));
  }

  /** One timer for all, so that the logs which are due share a command. */
  async #tick(): Promise<void> {
    const instant = performance.now();
    await inSlices(this.#own.values(), (log) => log.tick(instant));
    if (this.#own.size > 0) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }

  /** Reads from Redis, which may lack the last seconds of what the writer has told its followers. */
  async #readFromRedis(news: News | undefined, name: LogName, after: number, hasRead: boolean) {
    const heard = news?.latest;
    const heardUpTo = heard && after < heard.last ? heard.last : 0;
    // A first read asks the writer to store everything, since it has missed the earlier messages.
    const wanted = hasRead || after === Infinity ? heardUpTo : Number.MAX_SAFE_INTEGER;
    const page = await this.#read(name, after, wanted);
    // Messages may have taken this reader past what is stored, and its cursor must not go back.
    const isAheadOfRedis =
      page && page.epoch === heard?.epoch && page.last < after && after <= heard.last;
    return isAheadOfRedis ? { ...page, last: after, next: after } : page;
  }

  /** Readers that are woken together ask for the same page, and share one read of it. */
  #read(name: LogName, after: number, wanted: number): Promise<LogPage | undefined> {
    const request = `${after} ${wanted}${name.id}`;
    let page = this.#reads.get(request);
    if (page) return page;
    if (this.#reads.size === 0) process.nextTick(() => this.#reads.clear());
    this.#reads.set(request, (page = this.#fetch(name, after, wanted)));
    return page;
  }

  /** If Redis has less than the `wanted` cursor, it asks the writer for the rest. */
  async #fetch(
    { owner, id }: LogName,
    after: number,
    wanted: number,
  ): Promise<LogPage | undefined> {
    const shard = this.link.shardOf(owner);
    const cursor = after < Infinity && after;
    const reply = await this.link.run<PageReply | 0>(shard, 'readLog', logKeys(id), [
      cursor,
      wanted,
    ]);
    if (!Array.isArray(reply)) return undefined;
    const [epoch, state, first, last, next, chunks] = reply;
    return {
      epoch: String(epoch),
      state: String(state) as LogPage['state'],
      first: Number(first),
      last: Number(last),
      chunks,
      next: Number(next),
    };
  }

  #follow({ id }: LogName, wake: () => void): () => void {
    const following = this.#followed.get(id) ?? this.#startFollowing(id);
    following.watchers.add(wake);
    return () => {
      if (!following.watchers.delete(wake) || following.watchers.size > 0) return;
      following.subscription.cancel();
      this.#followed.delete(id);
    };
  }

  #startFollowing(id: string): Following {
    const subscription = this.bus.subscribe(`${LOG_PREFIX}:${id}`, (message) => {
      following.news.hear(message);
      following.heardAt = performance.now();
      wakeAll(following);
    });
    const [news, polledAt] = [new News(), performance.now()];
    const following: Following = { watchers: new Set(), subscription, news, polledAt, heardAt: 0 };
    // The log may change between a reader's first look and the start of the subscription.
    void subscription.ready.then(() => wakeAll(following));
    this.#followed.set(id, following);
    if (!this.link.closed)
      this.#poll ??= setInterval(() => void this.#pollAll(), POLL_STEP_MS).unref();
    return following;
  }

  /** One timer for all, so that their reads share a command. */
  async #pollAll(): Promise<void> {
    const instant = performance.now();
    await inSlices(this.#followed.values(), (following) => {
      const { polledAt, heardAt } = following;
      const dueAt = Math.min(Math.max(polledAt, heardAt) + POLL_MS, polledAt + BUSY_POLL_MS);
      if (instant + POLL_STEP_MS / 2 < dueAt) return;
      following.polledAt = instant;
      wakeAll(following);
    });
    if (this.#followed.size > 0) return;
    clearInterval(this.#poll);
    this.#poll = undefined;
  }
}

function wakeAll({ watchers }: Following): void {
  for (const wake of watchers) wake();
}
