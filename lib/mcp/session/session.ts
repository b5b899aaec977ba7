import type { LRUCache } from 'lru-cache';
import type { DecisionCode } from '../../codes.js';
import { Refusal } from '../../refusal.js';
import type { Caller } from '../../registry/caller.js';
import type { Log } from '../../store/contract.js';
import type { McpSettings } from '../options.js';
import {
  type Answer,
  isListChange,
  type Params,
  type RpcNotification,
  type RpcRequest,
  type RpcResponse,
} from '../protocol.js';
import { SERVER_FAILED, SESSION_CHANGED, SESSION_NOT_FOUND } from '../refusals.js';
import { OutgoingServers } from '../reuse/outgoing.js';
import type { Reuse } from '../reuse/reuse.js';
import type { Builds, McpCloseReason } from '../server.js';
import { Transport } from '../transport.js';
import { type Access, chargeAllocation, DIRECT, PROVISIONAL, type Visit } from '../visit.js';
import type { Endings } from './endings.js';
import type { Edit, SessionRecord } from './record.js';
import { SessionServer } from './session-server.js';
import type { Slots } from './slots.js';
import { SessionStreams } from './streams.js';
import { Tasks } from './tasks.js';

/**
 * ```
 *          ┌───────── sleep ──────────┐
 *          ▼                          │
 *       asleep ──▶ starting ──────▶ live        any of them ──▶ ended
 *                      ▲              │
 *                      └── rebuild ───┘
 * ```
 */
type State =
  | { kind: 'asleep' | 'ended'; server?: undefined }
  /** It has a slot, and its server is being built. */
  | { kind: 'starting'; server: SessionServer }
  | { kind: 'live'; server: SessionServer };

/** Where a session gets its servers. */
export interface SessionHost {
  readonly settings: McpSettings;
  readonly builds: Builds;
  readonly reuse: Reuse | undefined;
  readonly slots: Slots<Session>;
  readonly delivered: LRUCache<Log, number>;
  readonly endings: Endings;
  /** The session may no longer hold anything here. */
  settle(session: Session): void;
}

let uses = 0;

/** A session while this instance holds anything of it: a server, an open stream or a request. */
export class Session {
  readonly streams: SessionStreams;
  readonly outgoing: OutgoingServers | undefined;
  #state: State = { kind: 'asleep' };
  /** The latest rebuild, until it is over. Rebuilds take turns. */
  #rebuilding: Promise<SessionServer | Refusal> | undefined;
  /** HTTP requests that are still being prepared. */
  #visits = 0;
  #usedAt = 0;
  #useNumber = 0;
  /** Requests that have yet to reach the server. A cancel takes its request out. */
  readonly #waiting = new Set<RpcRequest>();

  constructor(
    private readonly host: SessionHost,
    readonly record: SessionRecord,
    /** Whom it last served. */
    public caller: Caller,
  ) {
    this.streams = new SessionStreams(host, this);
    this.outgoing = host.reuse && new OutgoingServers(host.reuse.outgoing);
    this.use();
  }

  get server(): SessionServer | undefined {
    return this.#state.server;
  }

  get ended(): boolean {
    return this.#state.kind === 'ended';
  }

  /** A paired session's token lives with its server, and goes with it. */
  get access(): Access {
    return this.server?.access ?? (this.record.fields.pairs ? PROVISIONAL : DIRECT);
  }

  get callCount(): number {
    return this.#servers.reduce((sum, each) => sum + each.transport.callCount, this.#waiting.size);
  }

  get busy(): boolean {
    return this.#visits > 0 || this.#servers.some(({ working }) => working);
  }

  get #servers(): SessionServer[] {
    const { server } = this;
    return [...(server ? [server] : []), ...(this.outgoing?.all ?? [])];
  }

  get usedAt(): number {
    return this.#usedAt;
  }

  get useNumber(): number {
    return this.#useNumber;
  }

  use(): void {
    this.#usedAt = this.host.settings.core.now();
    this.#useNumber = ++uses;
  }

  /** Keeps the session held, and from eviction, until `leave`. */
  enter(): this {
    this.#visits += 1;
    return this;
  }

  leave(visit: Visit): void {
    this.#visits -= 1;
    this.outgoing?.release(visit);
    if (!this.server) this.settle();
  }

  settle(): void {
    this.host.settle(this);
  }

  /** Stores an edit, and tells the instances that hold the session too. */
  async edit(edit: Edit): Promise<void> {
    const fields = await this.record.edit(edit);
    if (fields) await this.streams.tell({ type: 'record', fields });
  }

  expect(request: RpcRequest): void {
    this.#waiting.add(request);
  }

  /** Takes a request off the waiting list. False if a cancel got there first. */
  proceed(request: RpcRequest): boolean {
    return this.#waiting.delete(request);
  }

  /** Takes an answer or a notification from the client. True if no other instance needs it. */
  receive(message: RpcNotification | RpcResponse): boolean {
    const { kind, server } = this.#state;
    if (!('method' in message)) return this.#servers.some((each) => each.transport.answer(message));
    if (message.method !== 'notifications/cancelled') {
      if (kind === 'live') server.notify(message);
      return false;
    }
    const { requestId, reason } = message.params ?? {};
    if (this.#servers.some((each) => each.transport.cancel(requestId, reason))) return true;
    const waiting = [...this.#waiting].find(({ id }) => id === requestId);
    return waiting !== undefined && this.proceed(waiting);
  }

  /** Passes on to a live server what another instance has changed in the record. */
  catchUp(): void {
    if (this.#state.kind === 'live') void this.#state.server.catchUp(this.record.fields);
  }

  /** A server that suits the visit. It is rebuilt once, however many like requests race for it. */
  async serverFor(visit: Visit): Promise<SessionServer | Refusal> {
    while (this.#rebuilding) {
      const built = await this.#rebuilding;
      if (built instanceof Refusal && !this.server) return built;
    }
    const { server: current } = this;
    const suits = current && !this.host.reuse?.outgrown(current.stamp!, visit);
    const server = suits ? current : await this.rebuild(visit);
    if (!(server instanceof Refusal)) this.outgoing?.claim(visit, server);
    return server;
  }

  /**
   * Builds a server for the visit from the record. Only with `handOver`, which edits the record for
   * the new account, may the visit have another access than the session has.
   */
  rebuild(visit: Visit, handOver?: () => Edit): Promise<SessionServer | Refusal> {
    const rebuilding = Promise.allSettled([this.#rebuilding])
      .then(() => this.#rebuild(visit, handOver))
      .finally(() => {
        if (this.#rebuilding === rebuilding) this.#rebuilding = undefined;
      });
    return (this.#rebuilding = rebuilding);
  }

  /** Builds the first server, and resolves to its answer to the handshake. */
  async open(visit: Visit, hello: Params): Promise<Answer | Refusal> {
    const server = this.#seat(visit);
    if (server instanceof Refusal) return server;
    const answer = await this.#start(server, visit, hello, false);
    if (this.server === server) this.#state = { kind: 'live', server };
    return answer;
  }

  /** Closes the server. The next request rebuilds it, if the router does that. */
  sleep(reason: McpCloseReason): void {
    if (this.host.settings.resurrects) this.closeServer(reason);
    else void this.end(reason);
  }

  closeServer(reason: McpCloseReason): void {
    if (!this.ended) void this.#become({ kind: 'asleep' }, reason);
  }

  /** The session is gone for good, and it falls to this instance to tell the app. */
  async end(reason: McpCloseReason): Promise<void> {
    if (this.ended) return;
    const { endings } = this.host;
    endings.add(this.record, reason, this.access);
    await endings.tell(({ sessionId }) => sessionId === this.record.id, this.close(reason));
  }

  /** Drops all that this instance holds of the session, but not its record. */
  async close(reason: McpCloseReason): Promise<void> {
    if (this.ended) return;
    await Promise.all([this.#become({ kind: 'ended' }, reason), this.streams.close(reason)]);
  }

  reportEviction(code: DecisionCode): void {
    const { id: mcpSession, fields } = this.record;
    const { principal, tenant } = this.caller;
    const details = { part: 'mcp', action: 'evict', code, mcpSession } as const;
    this.host.settings.core.decisions.report(details, {
      principal,
      tenant,
      session: fields.session,
    });
  }

  /** Closes the servers that the session has. Resolves once they have closed. */
  #become(state: State, reason: McpCloseReason): Promise<unknown> {
    // A successor that fails is no reason to stop calls, unless the session's token goes with it.
    const goesOn = state.kind !== 'ended' && reason !== 'evicted' && this.access === DIRECT;
    const old = (!goesOn && this.outgoing?.removeAll()) || [];
    if (this.server) old.push(this.server);
    this.#state = state;
    if (!state.server) this.host.slots.release(this);
    this.streams.actFor(this.access);
    const closing = old.map((server) => server.close(reason));
    this.settle();
    return Promise.all(closing);
  }

  /** Reserves a slot, evicting if the policy allows, and puts an unbuilt server in it. */
  #seat(visit: Visit): SessionServer | Refusal {
    const { settings, slots, builds, reuse } = this.host;
    if (this.ended) return SESSION_NOT_FOUND;
    const eviction = slots.reserve(this, visit);
    if (eviction instanceof Refusal) return eviction;
    eviction?.victim.reportEviction(eviction.code);
    eviction?.victim.sleep('evicted');

    // Calls go on only while the session goes on acting for the same account.
    const spared = this.outgoing && this.server?.access === visit.access ? this.server : undefined;
    const refusal = spared && this.outgoing!.add(spared, visit);
    if (refusal) return refusal;

    const tasks = new Tasks(settings.core.now);
    const transport = new Transport(this.record.id, {
      send: (json) => this.streams.get.send(json),
      see: (message) => {
        if (isListChange(message)) reuse?.listChanged();
        else if (tasks.note(message)) this.use();
      },
      cutOff: () => settings.core.draining,
      closed: () => this.server === server && this.sleep('closed'),
    });
    const server = new SessionServer(
      builds.add(),
      transport,
      tasks,
      visit.access,
      reuse?.stampOf(visit),
    );
    this.caller = visit.caller;
    if (spared) this.#state = { kind: 'starting', server };
    else void this.#become({ kind: 'starting', server }, 'replaced');
    this.outgoing?.closeIdle();
    return server;
  }

  async #start(server: SessionServer, visit: Visit, hello: Params, resurrected: boolean) {
    try {
      return await server.start(visit, hello, resurrected);
    } catch (error) {
      return this.#fail(server, visit, 'Building an MCP server threw', error);
    }
  }

  #fail(server: SessionServer, { req }: Visit, what: string, error: unknown): Refusal {
    this.host.settings.core.warnings.fault('server_failed', what, error, req);
    if (this.server === server) this.sleep('failed');
    return SERVER_FAILED;
  }

  async #rebuild(visit: Visit, handOver?: () => Edit): Promise<SessionServer | Refusal> {
    const { settings } = this.host;
    const expected = handOver ? this.access : visit.access;
    // To replace a reusable server was the router's choice, so the caller does not pay for it.
    const refusal = this.server && !handOver ? undefined : await chargeAllocation(settings, visit);
    if (refusal || this.access !== expected) return refusal ?? SESSION_CHANGED;
    const server = this.#seat(visit);
    if (server instanceof Refusal) return server;
    if (handOver) void this.edit(handOver());

    const { hello, unbuilt } = this.record.fields;
    const answer = await this.#start(server, visit, JSON.parse(hello) as Params, !unbuilt);
    if (answer instanceof Refusal) return answer;
    if (answer.result) {
      server.notify();
      await server.catchUp(this.record.fields, visit);
      if (unbuilt) await this.edit({ remove: ['unbuilt'] });
    }
    if (this.server !== server) return this.ended ? SESSION_NOT_FOUND : SESSION_CHANGED;
    if (answer.error) {
      const what = 'A rebuilt MCP server refused its handshake';
      return this.#fail(server, visit, what, answer.error.message);
    }
    this.#state = { kind: 'live', server };
    if (unbuilt) return server;
    const code = handOver ? 'paired' : 'resurrected';
    const details = { part: 'mcp', action: 'rebuild', code, mcpSession: this.record.id } as const;
    settings.core.decisions.report(details, visit.caller, visit.req);
    return server;
  }
}
