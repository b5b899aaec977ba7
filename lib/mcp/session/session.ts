import type { DecisionCode } from '../../codes.js';
import type { Caller } from '../../registry/caller.js';
import type { Access } from '../pairing/access.js';
import type { RpcNotification, RpcRequest, RpcResponse } from '../protocol.js';
import type { McpCloseReason } from '../server.js';
import type { Visit } from '../visit.js';
import type { Edit, SessionRecord } from './record.js';
import { SessionServers } from './servers.js';
import type { SessionServer } from './session-server.js';
import { SessionStreams } from './streams.js';
import type { SessionTable } from './table.js';

let uses = 0;

/** A session while this instance holds anything of it: a server, an open stream or a request. */
export class Session {
  readonly streams: SessionStreams;
  readonly servers: SessionServers;
  #ended = false;
  /** HTTP requests that are still being prepared. */
  #visits = 0;
  #usedAt = 0;
  #useNumber = 0;
  /** Requests that have yet to reach the server. A cancel takes its request out. */
  readonly #waiting = new Set<RpcRequest>();

  constructor(
    private readonly table: SessionTable,
    readonly record: SessionRecord,
    /** Whom it last served. */
    public caller: Caller,
  ) {
    this.streams = new SessionStreams(table, this);
    this.servers = new SessionServers(table, this);
    this.use();
  }

  get server(): SessionServer | undefined {
    return this.servers.current;
  }

  get ended(): boolean {
    return this.#ended;
  }

  get access(): Access {
    return this.servers.access;
  }

  get callCount(): number {
    const { all } = this.servers;
    return all.reduce((sum, each) => sum + each.transport.callCount, this.#waiting.size);
  }

  get busy(): boolean {
    return this.#visits > 0 || this.servers.all.some(({ working }) => working);
  }

  get usedAt(): number {
    return this.#usedAt;
  }

  /** Orders uses that the clock cannot tell apart. */
  get useNumber(): number {
    return this.#useNumber;
  }

  use(): void {
    this.#usedAt = this.table.settings.core.now();
    this.#useNumber = ++uses;
  }

  /** Keeps the session held, and from eviction, until `leave`. */
  enter(): this {
    this.#visits += 1;
    return this;
  }

  leave(visit: Visit): void {
    this.#visits -= 1;
    this.servers.release(visit);
    if (!this.server) this.settle();
  }

  settle(): void {
    this.table.settle(this);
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
    const { all, live } = this.servers;
    if (!('method' in message)) return all.some((each) => each.transport.answer(message));
    if (message.method !== 'notifications/cancelled') {
      live?.notify(message);
      return false;
    }
    const { requestId, reason } = message.params ?? {};
    if (all.some((each) => each.transport.cancel(requestId, reason))) return true;
    const waiting = [...this.#waiting].find(({ id }) => id === requestId);
    return waiting !== undefined && this.proceed(waiting);
  }

  /** Closes the server. The next request rebuilds it, if the router does that. */
  sleep(reason: McpCloseReason): void {
    if (!this.table.settings.resurrects) void this.end(reason);
    else if (!this.ended) void this.servers.close(reason);
  }

  /** The session is gone for good, and it falls to this instance to tell the app. */
  async end(reason: McpCloseReason): Promise<void> {
    if (this.ended) return;
    const { endings } = this.table;
    endings.add(this, reason);
    await endings.tell(({ sessionId }) => sessionId === this.record.id, this.close(reason));
  }

  /** Drops all that this instance holds of the session, but not its record. */
  async close(reason: McpCloseReason): Promise<void> {
    if (this.ended) return;
    this.#ended = true;
    await Promise.all([this.servers.close(reason), this.streams.close(reason)]);
  }

  reportEviction(code: DecisionCode): void {
    const { id: mcpSession, fields } = this.record;
    const { principal, tenant } = this.caller;
    const details = { part: 'mcp', action: 'evict', code, mcpSession } as const;
    this.table.settings.core.decisions.report(details, {
      principal,
      tenant,
      session: fields.session,
    });
  }
}
