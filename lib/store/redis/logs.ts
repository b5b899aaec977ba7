import type { Log, LogPage, Logs, LogTerms, LogWriter, Subscription, Usage } from '../contract.js';
import { MemoryLogs } from '../memory/logs.js';
import type { Bus } from './bus.js';
import { nameOf } from './encoding.js';
import { type Items, LOGS } from './items.js';
import type { Link } from './link.js';
import { LogSender, type LogName } from './log-sender.js';
import { OwnLog, TICK_MS } from './own-log.js';
import { SharedLogs } from './shared-logs.js';

/** Messages only hasten a reader. This poll finds whatever they fail to announce. */
const POLL_MS = 1000;

type PageReply = [Buffer, Buffer, first: number, last: number, next: number, chunks: Buffer[]];

/** All of this instance's readers of a log that is written elsewhere. */
interface Following {
  watchers: Set<() => void>;
  subscription: Subscription;
  /** The page that came with the latest message, if one did, and the cursor that it follows. */
  news: { after: number; page: LogPage } | undefined;
}

/** Serves a log from its copy in this process if it is written here, and otherwise from Redis. */
export class RedisLogs implements Logs {
  readonly #copies: MemoryLogs;
  readonly #sender: LogSender;
  readonly #shared: SharedLogs;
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
    items.ledgerOf(LOGS).limits = { maxBytes };
    this.#copies = new MemoryLogs(maxBytes);
    this.#sender = new LogSender(link, items.ledgerOf(LOGS), this.#copies);
    this.#shared = new SharedLogs(link, this.#sender, maxBytes);
  }

  at(owner: string, key: string, now: () => number): Log {
    const name = { owner, id: nameOf(owner, key) };
    const copy = this.#copies.at(owner, key, now);
    /** A reader that began on the copy finishes on it, and so does not depend on Redis. */
    let held: OwnLog | undefined;
    let watchers = 0;
    return {
      open: (terms) =>
        terms.kind === 'shared'
          ? this.#shared.open(name, terms)
          : this.#open(name, key, terms, now),
      read: async (after) => {
        const own = this.#own.get(name.id) ?? held;
        // It may be out of date by now, and only a watcher will hear of that.
        const news = watchers > 0 ? this.#followed.get(name.id)?.news : undefined;
        if (!own) return news?.after === after ? news.page : this.#read(name, after);
        return (await copy.read(after)) ?? (own.stored ? this.#read(name, after) : undefined);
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
        this.#shared.discard(name.id);
        await Promise.all([copy.delete(), this.items.remove(LOGS, name.id)]);
      },
    };
  }

  usage(): Promise<Usage> {
    return this.items.ledgerOf(LOGS).settle();
  }

  /** Drops what this process holds. The caller removes the same logs from Redis. */
  dropSession(owner: string, session: string | undefined, tenant: string | undefined): void {
    this.#copies.dropSession(owner, session, tenant);
    this.#shared.dropSession(owner, session, tenant);
  }

  clear(): void {
    this.#copies.clear();
  }

  /** Stores what it can. A log that is still open reads as broken once its lease has run out. */
  async close(): Promise<void> {
    const own = Array.from(this.#own.values(), (log) => log.flush());
    await Promise.allSettled([...own, this.#shared.flush()]);
    clearInterval(this.#ticker);
    clearInterval(this.#poll);
  }

  #open(name: LogName, key: string, terms: LogTerms, now: () => number): LogWriter {
    const copy = this.#copies.openCopy(name.owner, key, terms, now);
    const log = new OwnLog(name, terms, copy, this.#sender, () => {
      if (this.#own.get(name.id) === log) this.#own.delete(name.id);
    });
    this.#own.set(name.id, log);
    if (!this.#hearsNudges) this.#hearNudges();
    if (!this.link.closed) this.#ticker ??= setInterval(() => this.#tick(), TICK_MS).unref();
    return log;
  }

  /** Redis names a log on this channel when another instance begins to read it, or removes it. */
  #hearNudges(): void {
    this.#hearsNudges = true;
    this.bus.subscribe(`writer:${this.#sender.instanceId}`, (name) => {
      void this.#own.get(name.slice(LOGS.length + 1))?.flush();
    });
  }

  /** One timer for all, so that the logs which are due share a command. */
  #tick(): void {
    const instant = performance.now();
    for (const log of this.#own.values()) log.tick(instant);
    if (this.#own.size > 0) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }

  /** Readers that are woken together ask for the same page, and share one read of it. */
  #read(name: LogName, after: number): Promise<LogPage | undefined> {
    const request = after + name.id;
    let page = this.#reads.get(request);
    if (page) return page;
    if (this.#reads.size === 0) process.nextTick(() => this.#reads.clear());
    this.#reads.set(request, (page = this.#fetch(name, after)));
    return page;
  }

  async #fetch({ owner, id }: LogName, after: number): Promise<LogPage | undefined> {
    const names = [`${LOGS}:${id}`, `${LOGS}:${id}:content`];
    const shard = this.link.shardOf(owner);
    const cursor = after < Infinity && after;
    const reply = await this.link.run<PageReply | 0>(shard, 'readLog', names, [cursor]);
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
    const subscription = this.bus.subscribe(`${LOGS}:${id}`, (text) => wakeAll(following, text));
    const following: Following = { watchers: new Set(), subscription, news: undefined };
    // The log may change between a reader's first look and the start of the subscription.
    void subscription.ready.then(() => wakeAll(following));
    this.#followed.set(id, following);
    if (!this.link.closed) this.#poll ??= setInterval(() => this.#pollAll(), POLL_MS).unref();
    return following;
  }

  /** One timer for all, so that their reads share a command. */
  #pollAll(): void {
    for (const following of this.#followed.values()) wakeAll(following);
    if (this.#followed.size > 0) return;
    clearInterval(this.#poll);
    this.#poll = undefined;
  }
}

function wakeAll(following: Following, announcement = ''): void {
  following.news = announcement ? parseNews(announcement) : undefined;
  for (const wake of following.watchers) wake();
}

/** A line of figures, which ends with the chunks' lengths in bytes, and then the chunks. */
function parseNews(announcement: string): Following['news'] {
  const lineEnd = announcement.indexOf('\n');
  const [epoch = '', state, ...figures] = announcement.slice(0, lineEnd).split(' ');
  const [first = 0, after = 0, last = 0, ...lengths] = figures.map(Number);
  const bytes = Buffer.from(announcement.slice(lineEnd + 1));
  let at = 0;
  const chunks = lengths.map((length) => bytes.subarray(at, (at += length)));
  const page = { epoch, state: state as LogPage['state'], first, last, chunks, next: last };
  return { after, page };
}
