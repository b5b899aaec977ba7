import { setTimeout as delay } from 'node:timers/promises';
import type { Request, Response } from 'express';
import { readJsonBody } from '../http/json-body.js';
import { FOREIGN_ORIGIN } from '../http/origin.js';
import { Refusal, SHUTTING_DOWN } from '../refusal.js';
import { budgetOwnerOf } from '../registry/caller.js';
import type { Dropped, OwnerName, Part, SessionName, Snapshot } from '../registry/core.js';
import { bearerOf } from '../registry/credentials.js';
import { Arrivals } from './arrivals.js';
import { allowBrowser, answerPreflight } from './cors.js';
import { RouterName, type RouterNews } from './instances.js';
import type { McpSettings } from './options.js';
import {
  invalidMessage,
  isRequest,
  type Message,
  parsePost,
  type Post,
  type RpcRequest,
  SESSION_METHODS,
} from './protocol.js';
import {
  methodNotAllowed,
  NOT_ACCEPTABLE,
  sendRefusal,
  SERVER_FAILED,
  SESSION_NOT_FOUND,
} from './refusals.js';
import { acceptsJson, acceptsStream } from './reply.js';
import { Reuse } from './reuse/reuse.js';
import { takeRoom } from './room.js';
import { Builds } from './server.js';
import { SessionEra } from './session/session-era.js';
import { SessionTable } from './session/table.js';
import { StatelessEra } from './stateless/stateless-era.js';
import { identify, isStateless, isTooLate, reportRefusal, type Visit } from './visit.js';

const SWEEP_MS = 1000;
const DRAIN_POLL_MS = 20;
/** With no call running, a client that is slow to send or to read gets this long. */
const LAST_ARRIVALS_MS = 2000;

/** All that stands behind one router: it sends each request to its era, and winds both down. */
export class Endpoint implements Part {
  readonly verifiesTokens: boolean;
  readonly #arrivals: Arrivals;
  readonly #name: RouterName;
  readonly #builds: Builds;
  readonly #reuse: Reuse | undefined;
  readonly #table: SessionTable;
  readonly #sessions: SessionEra;
  readonly #stateless: StatelessEra;
  readonly #sweeper: NodeJS.Timeout;
  #sweptAt = 0;
  #closed = false;

  constructor(private readonly settings: McpSettings) {
    const { core, name, server, reusable, checkBearer, idleTtlMs } = settings;
    this.verifiesTokens = checkBearer !== undefined;
    this.#arrivals = new Arrivals(core);
    this.#name = new RouterName(core, name, (news) => {
      this.#hear(news).catch((error: unknown) => {
        core.warnings.fault('server_failed', "Another instance's news was dropped", error);
      });
    });
    this.#builds = new Builds(server, core.warnings);
    if (reusable) this.#reuse = new Reuse(settings, () => void this.#name.tell({ kind: 'stale' }));
    this.#table = new SessionTable(settings, this.#builds, this.#reuse);
    this.#sessions = new SessionEra(settings, this.#table);
    this.#stateless = new StatelessEra(settings, this.#builds, this.#reuse);
    this.#sweeper = setInterval(() => this.#sweep(), Math.min(SWEEP_MS, idleTtlMs)).unref();
  }

  /** Nothing of the body is read until the caller is known. */
  async handle(req: Request, res: Response, mount: string): Promise<void> {
    const { settings } = this;
    const inTime = this.#arrivals.enter(req, res);
    if (settings.flood) await settings.flood.takeOver(req);
    const unfit = checkHead(settings, req, res);
    if (!unfit && req.method === 'OPTIONS') return answerPreflight(req, res);

    const token = settings.checkBearer && bearerOf(req);
    const exempt = token === undefined && settings.pairing;
    const grant = unfit ?? (exempt ? undefined : await settings.checkBearer?.(token, req));
    const tag = this.#name.tag ?? this.#name.learn(mount, req);
    const who = identify(settings, req, grant instanceof Refusal ? undefined : grant);
    const visit: Visit = { req, res, mount, tag, inTime, ...who };
    if (grant instanceof Refusal) return this.#refuse(visit, grant);

    const owner = budgetOwnerOf(this.#sessions.pairing.callerBehind(visit));
    const budget = { running: settings.core.running, owner, maxBytes: settings.maxBodyBytes };
    const body = req.method === 'POST' ? await readJsonBody(req, res, budget) : undefined;
    if (body instanceof Refusal) return this.#refuse(visit, withRemedy(body));
    const post = body && parsePost(body.value);
    if (post instanceof Refusal) return this.#refuse(visit, post);
    const giveBack = post && takeRoom(req, post.messages, body, budget);
    if (giveBack instanceof Refusal) return this.#refuse(visit, giveBack, post);
    try {
      const refusal = await this.#serve(visit, post);
      // A 404 would make the client give up a session that another instance can serve.
      const leaving = refusal === SESSION_NOT_FOUND && settings.core.draining;
      if (refusal) this.#refuse(visit, leaving ? SHUTTING_DOWN : refusal, post);
    } catch (error) {
      settings.core.warnings.fault('server_failed', 'An MCP request failed', error, req);
      this.#refuse(visit, SERVER_FAILED, post);
    }
    if (!giveBack) return;
    if (visit.running) visit.running.whenFinished(giveBack);
    else giveBack();
  }

  async announce(news: RouterNews): Promise<void> {
    await Promise.all([this.#hear(news), this.#name.tell(news)]);
  }

  /** The timer sweeps by itself. Doing it by the clock too keeps an injected clock exact. */
  swept(): SessionTable {
    if (this.settings.core.now() - this.#sweptAt >= SWEEP_MS) this.#sweep();
    return this.#table;
  }

  async usage(): Promise<Snapshot['mcp']> {
    const { entries, bytes } = await this.swept().records.usage(this.#name.tag);
    const live = this.#table.slots.size;
    return { entries: Math.max(entries, live), bytes, live };
  }

  async report({ mcp }: Snapshot): Promise<void> {
    const { entries, bytes, live } = await this.usage();
    mcp.entries += entries;
    mcp.bytes += bytes;
    mcp.live += live;
  }

  beforeDrop(dropped: Dropped): Promise<void> {
    return this.#table.beforeDrop(dropped, this.#name);
  }

  endSession(ended: SessionName): Promise<void> {
    return this.#table.drop(ended);
  }

  forget(forgotten: OwnerName): Promise<void> {
    this.#stateless.forget(forgotten);
    this.#reuse?.forgetOwner(forgotten.owner);
    return this.#table.drop(forgotten);
  }

  /** Looking now and then costs a request nothing, and keeps the process alive meanwhile. */
  async drain(): Promise<void> {
    this.#stateless.listeners.end();
    await this.#table.letGoOfReaders();
    for (let busyAt = performance.now(); !this.#closed;) {
      if (this.#table.busy || this.#stateless.busy) busyAt = performance.now();
      else if (!this.#arrivals.busy || performance.now() - busyAt > LAST_ARRIVALS_MS) return;
      // One that was waiting for its server may have begun since the last look.
      for (const each of [...this.#table.transports, ...this.#stateless.transports]) {
        each.endEventStreams();
      }
      await delay(DRAIN_POLL_MS);
    }
  }

  /** Closes every server and stream, and waits for the app's callbacks. */
  async reset(): Promise<void> {
    this.#reuse?.forget('shutdown');
    const recordsSurvive = this.#closed && this.settings.core.store.shared;
    await Promise.all([
      this.#table.closeAll(recordsSurvive, this.#name),
      this.#builds.closeAll(),
      this.#stateless.sdk.close(),
    ]);
  }

  close(): Promise<void> {
    this.#closed = true;
    clearInterval(this.#sweeper);
    this.#name.close();
    return this.reset();
  }

  async #serve(visit: Visit, post: Post | undefined): Promise<Refusal | undefined> {
    const { req } = visit;
    if (this.#closed) return SHUTTING_DOWN;
    this.swept();
    if (post?.batch && post.messages.some((each) => isStateless(req, each) || isInitialize(each))) {
      return invalidMessage('initialize and stateless requests cannot be part of a batch');
    }
    const first = post?.messages[0];
    const stateless = first && isStateless(req, first);
    if (!first || !(stateless || isInitialize(first))) return this.#sessions.serve(visit, post);
    if (isTooLate(this.settings, visit)) return SHUTTING_DOWN;
    return stateless
      ? this.#stateless.serve(visit, first)
      : this.#sessions.open(visit, first as RpcRequest);
  }

  #refuse(visit: Visit, refusal: Refusal, post?: Post): void {
    const { res } = visit;
    reportRefusal(this.settings, visit, refusal.code);
    const only = post?.batch === false ? post.messages[0] : undefined;
    if (res.headersSent) res.end();
    else sendRefusal(res, refusal, only && isRequest(only) ? only.id : null);
  }

  #sweep(): void {
    const { core, idleTtlMs } = this.settings;
    this.#sweptAt = core.now();
    this.#table.sweep((session, listener) =>
      this.#sessions.review(session, listener).catch((error: unknown) => {
        core.warnings.fault('server_failed', 'Checking an open MCP stream failed', error);
      }),
    );
    this.#reuse?.pool.discardUpTo(this.#sweptAt - idleTtlMs, 'idle');
  }

  async #hear(news: RouterNews): Promise<void> {
    if (news.kind === 'stale') return this.#reuse?.forget('replaced');
    if (news.kind !== 'resource') this.#reuse?.announce();
    this.#stateless.sdk.announce(news);
    await this.#table.announce(news);
  }
}

/** The refusals that need neither the caller nor the body. */
function checkHead(settings: McpSettings, req: Request, res: Response): Refusal | undefined {
  if (!allowBrowser(settings, req, res)) return FOREIGN_ORIGIN;
  switch (req.method) {
    case 'POST':
      return acceptsJson(req) || acceptsStream(req) ? undefined : NOT_ACCEPTABLE;
    case 'GET':
    case 'DELETE':
      return isStateless(req) ? methodNotAllowed('POST') : undefined;
    case 'OPTIONS':
      return undefined;
    default:
      return methodNotAllowed(SESSION_METHODS);
  }
}

function isInitialize(message: Message): message is RpcRequest {
  return isRequest(message) && message.method === 'initialize';
}

function withRemedy(unread: Refusal): Refusal {
  if (unread.code !== 'body_too_large') return unread;
  return new Refusal(unread.code, `${unread.detail} The server can raise maxBodyBytes.`);
}
