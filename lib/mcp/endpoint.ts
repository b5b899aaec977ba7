import type { Snapshot } from '../registry/core.js';
import { allocationLimiter } from './access/allocation-limiter.js';
import { authenticate } from './access/bearer.js';
import type { Visit } from './access/visit.js';
import { AnswerCache } from './answer-cache.js';
import type { McpSettings } from './options.js';
import { isRequest, type Message, type RpcRequest } from './protocol/messages.js';
import type { Post } from './protocol/parse.js';
import {
  invalidMessage,
  type Refusal,
  SESSION_NOT_FOUND,
  SHUTTING_DOWN,
} from './protocol/refusals.js';
import { isStateless } from './protocol/versions.js';
import { type Change, type News, Relay } from './relay.js';
import type { Services } from './services.js';
import { announceToSessions } from './session/get-stream.js';
import { initialize } from './session/initialize.js';
import { hearOfSession } from './session/other-instances.js';
import { reviewIfDue } from './session/review.js';
import { SessionTable } from './session/table.js';
import { serveSession } from './session/verbs.js';
import { StatelessEra } from './stateless/stateless-era.js';

const SWEEP_MS = 1000;

/** All that stands behind one router: it sends each request to its era, and winds both down. */
export class Endpoint {
  readonly table: SessionTable;
  readonly #services: Services;
  readonly #stateless: StatelessEra;
  readonly #sweeper: NodeJS.Timeout;
  #sweptAt = 0;

  constructor(settings: McpSettings) {
    const { core, reusable, idleTtlMs } = settings;
    const relay = new Relay(settings, (news) => this.#hear(news));
    this.table = new SessionTable(settings, relay);
    this.#services = {
      settings,
      relay,
      table: this.table,
      limitAllocation: allocationLimiter(settings),
      cache: reusable ? new AnswerCache(core.now, idleTtlMs) : undefined,
      leases: new Set(),
      closed: false,
      listChanged: () => {
        if (!reusable) return;
        this.#forgetLists();
        void relay.tell({ type: 'stale-cache' });
      },
    };
    this.#stateless = new StatelessEra(this.#services);
    this.#sweeper = setInterval(() => this.#sweep(), Math.min(SWEEP_MS, idleTtlMs)).unref();
  }

  /** Answers the request, or resolves to the refusal to answer it with. */
  async serve(visit: Visit, post: Post | undefined): Promise<Refusal | undefined> {
    const services = this.#services;
    this.sweepIfDue();
    if (post?.batch && post.messages.some((each) => standsAlone(visit, each))) {
      return invalidMessage('initialize and stateless requests cannot be part of a batch');
    }
    const first = post?.messages[0];
    const stateless = first !== undefined && isStateless(visit.req, first);
    const opens = first !== undefined && !stateless && isInitialize(first);

    const refusal =
      (opens ? await services.limitAllocation(visit) : undefined) ??
      (await authenticate(services.settings, visit));
    if (refusal || services.closed) return refusal ?? SHUTTING_DOWN;
    if (stateless) return this.#stateless.serve(visit, first);
    const refused = await (opens
      ? initialize(services, visit, first)
      : serveSession(services, visit, post));
    // A 404 would make the client give up a session that another instance can serve.
    return refused === SESSION_NOT_FOUND && services.closed ? SHUTTING_DOWN : refused;
  }

  async announce(change: Change): Promise<void> {
    this.#apply(change);
    await this.#services.relay.tell({ type: 'change', change });
  }

  /** The timer does this by itself. Doing it by the clock too keeps an injected clock exact. */
  sweepIfDue(): void {
    if (this.#services.settings.core.now() - this.#sweptAt >= SWEEP_MS) this.#sweep();
  }

  async endSession(owner: string, name: string): Promise<void> {
    const { table } = this;
    const ending = [...table.held.values()].filter(
      (session) => session.fields.session === name && (session.bond ?? session).owner === owner,
    );
    const closing = ending.map(async (session) => {
      const { server } = session;
      table.end(session, 'ended');
      await Promise.all([table.records.delete(session), server?.close('ended')]);
    });
    await Promise.all([...closing, table.records.noteEnding(owner, name)]);
  }

  async report({ mcp }: Snapshot): Promise<void> {
    this.sweepIfDue();
    const { entries, bytes } = await this.table.records.usage();
    mcp.entries += Math.max(entries, this.table.slots.size);
    mcp.bytes += bytes;
    mcp.live += this.table.slots.size;
  }

  /** Closes every server and stream, and waits for the `onClose` callbacks. */
  async reset(): Promise<void> {
    const { table, cache, leases } = this.#services;
    for (const session of table.held.values()) table.end(session, 'shutdown');
    cache?.clear();
    this.#stateless.pool.discardUpTo(Infinity, 'shutdown');
    const closing = [...leases].map((lease) => lease.close('shutdown'));
    await Promise.all([...closing, this.#stateless.sdk.close()]);
  }

  close(): Promise<void> {
    this.#services.closed = true;
    clearInterval(this.#sweeper);
    this.#services.relay.close();
    return this.reset();
  }

  #sweep(): void {
    const { core, idleTtlMs } = this.#services.settings;
    this.#sweptAt = core.now();
    for (const session of this.table.held.values()) {
      this.table.expire(session);
      reviewIfDue(this.#services, session, this.#sweptAt);
    }
    this.#stateless.pool.discardUpTo(this.#sweptAt - idleTtlMs, 'idle');
  }

  #hear(news: News): void {
    if (news.type === 'change') this.#apply(news.change);
    else if (news.type === 'stale-cache') this.#forgetLists();
    else hearOfSession(this.#services, news);
  }

  #apply(change: Change): void {
    if (change.kind !== 'resource' && this.#services.cache) {
      this.#forgetLists();
      for (const { server } of this.table.held.values()) if (server) server.outdated = true;
    }
    announceToSessions(this.#services, change);
    this.#stateless.sdk.announce(change);
  }

  #forgetLists(): void {
    this.#services.cache?.clear();
    this.#stateless.pool.discardUpTo(Infinity, 'replaced');
  }
}

function isInitialize(message: Message): message is RpcRequest {
  return isRequest(message) && message.method === 'initialize';
}

function standsAlone({ req }: Visit, message: Message): boolean {
  return isStateless(req, message) || isInitialize(message);
}
