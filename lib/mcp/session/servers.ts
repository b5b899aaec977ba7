import { Refusal } from '../../refusal.js';
import { type Access, accessAsleep, DIRECT } from '../pairing/access.js';
import { type Answer, isListChange, type Params } from '../protocol.js';
import { SERVER_FAILED, SESSION_CHANGED, SESSION_NOT_FOUND } from '../refusals.js';
import { SessionReuse } from '../reuse/session-reuse.js';
import type { McpCloseReason } from '../server.js';
import { Transport } from '../transport.js';
import { chargeAllocation, type Visit } from '../visit.js';
import type { Edit } from './record.js';
import { SessionServer } from './session-server.js';
import type { Session } from './session.js';
import type { SessionTable } from './table.js';
import { Tasks } from './tasks.js';

/**
 * ```
 *          ┌───────── close ──────────┐
 *          ▼                          │
 *       asleep ──▶ starting ──────▶ live
 *                      ▲              │
 *                      └── rebuild ───┘
 * ```
 */
type State =
  | { kind: 'asleep'; server?: undefined }
  /** It has a slot, and its server is being built. */
  | { kind: 'starting'; server: SessionServer }
  | { kind: 'live'; server: SessionServer };

const ASLEEP: State = { kind: 'asleep' };

/** Builds, replaces and closes the servers of one session. */
export class SessionServers {
  readonly reuse: SessionReuse | undefined;
  #state = ASLEEP;
  /** The latest rebuild, until it is over. Rebuilds take turns. */
  #rebuilding: Promise<SessionServer | Refusal> | undefined;

  constructor(
    private readonly table: SessionTable,
    private readonly session: Session,
  ) {
    this.reuse = table.reuse && new SessionReuse(table.reuse, session.record);
  }

  /** The one that has the session's slot, built or not. */
  get current(): SessionServer | undefined {
    return this.#state.server;
  }

  /** The current one, once it has had its handshake. */
  get live(): SessionServer | undefined {
    return this.#state.kind === 'live' ? this.#state.server : undefined;
  }

  /** With those that have been replaced, and are finishing their calls. */
  get all(): SessionServer[] {
    const { current } = this;
    const outgoing = this.reuse?.outgoing ?? [];
    return current ? [current, ...outgoing] : outgoing;
  }

  get access(): Access {
    return this.current?.access ?? accessAsleep(this.session.record.fields);
  }

  /** Builds the first server, and sends it the handshake. */
  async open(
    visit: Visit,
    hello: Params,
  ): Promise<{ server: SessionServer; answer: Answer } | Refusal> {
    const server = this.#seat(visit);
    if (server instanceof Refusal) return server;
    const answer = await this.#start(server, visit, hello, false);
    if (this.current === server) this.#state = { kind: 'live', server };
    return answer instanceof Refusal ? answer : { server, answer };
  }

  /** A server that suits the visit. It is rebuilt once, however many like requests race for it. */
  async serverFor(visit: Visit): Promise<SessionServer | Refusal> {
    while (this.#rebuilding) {
      const built = await this.#rebuilding;
      if (built instanceof Refusal && !this.current) return built;
    }
    const { current, reuse } = this;
    const suits = current && !reuse?.outgrown(current, visit);
    const server = suits ? current : await this.rebuild(visit);
    if (!(server instanceof Refusal)) reuse?.lend(visit, server);
    return server;
  }

  /** The visit has called its server, or never will. */
  release(visit: Visit): void {
    this.reuse?.release(visit);
  }

  /** Closes the replaced servers whose calls have ended. */
  closeIdle(): void {
    if (this.reuse?.closeIdle()) this.session.settle();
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

  /** Resolves once they have closed. */
  close(reason: McpCloseReason): Promise<unknown> {
    return this.#become(ASLEEP, reason);
  }

  #become(state: State, reason: McpCloseReason): Promise<unknown> {
    const { session } = this;
    // A successor that fails is no reason to stop calls, unless the session's token goes with it.
    const goesOn = !session.ended && reason !== 'evicted' && this.access === DIRECT;
    const old = (!goesOn && this.reuse?.removeAll()) || [];
    if (this.current) old.push(this.current);
    this.#state = state;
    if (!state.server) this.table.slots.release(session);
    session.streams.actFor(this.access);
    const closing = old.map((server) => server.close(reason));
    session.settle();
    return Promise.all(closing);
  }

  /** Reserves a slot, evicting if the policy allows, and puts an unbuilt server in it. */
  #seat(visit: Visit): SessionServer | Refusal {
    const { session, reuse, current } = this;
    if (session.ended) return SESSION_NOT_FOUND;
    const eviction = this.table.slots.reserve(session, visit);
    if (eviction instanceof Refusal) return eviction;
    eviction?.victim.reportEviction(eviction.code);
    eviction?.victim.sleep('evicted');

    // Calls go on only while the session goes on acting for the same account.
    const keepsItsCalls = reuse && current?.access === visit.access;
    const refusal = keepsItsCalls && reuse.retire(current, visit);
    if (refusal) return refusal;

    const server = this.#unbuilt(visit.access);
    reuse?.stamp(server, visit);
    session.caller = visit.caller;
    if (keepsItsCalls) this.#state = { kind: 'starting', server };
    else void this.#become({ kind: 'starting', server }, 'replaced');
    reuse?.closeIdle();
    return server;
  }

  #unbuilt(access: Access): SessionServer {
    const { table, session } = this;
    const { core } = table.settings;
    const tasks = new Tasks(core.now);
    const transport = new Transport(session.record.id, {
      send: (json) => session.streams.get.send(json),
      see: (message) => {
        if (isListChange(message)) table.reuse?.listChanged();
        else if (tasks.note(message)) session.use();
      },
      cutOff: () => core.draining,
      closed: () => this.current === server && session.sleep('closed'),
    });
    const server = new SessionServer(table.builds.add(), transport, tasks, access);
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
    this.table.settings.core.warnings.fault('server_failed', what, error, req);
    if (this.current === server) this.session.sleep('failed');
    return SERVER_FAILED;
  }

  async #rebuild(visit: Visit, handOver?: () => Edit): Promise<SessionServer | Refusal> {
    const { session } = this;
    const { record } = session;
    const { settings } = this.table;
    const expected = handOver ? this.access : visit.access;
    // To replace a reusable server was the router's choice, so the caller does not pay for it.
    const refusal = this.current && !handOver ? undefined : await chargeAllocation(settings, visit);
    if (refusal || this.access !== expected) return refusal ?? SESSION_CHANGED;
    const server = this.#seat(visit);
    if (server instanceof Refusal) return server;
    if (handOver) void session.edit(handOver());

    const { hello, unbuilt } = record.fields;
    const answer = await this.#start(server, visit, JSON.parse(hello) as Params, !unbuilt);
    if (answer instanceof Refusal) return answer;
    if (answer.result) {
      server.notify();
      await server.catchUp(record.fields, visit);
      if (unbuilt) await session.edit({ remove: ['unbuilt'] });
    }
    if (this.current !== server) return session.ended ? SESSION_NOT_FOUND : SESSION_CHANGED;
    if (answer.error) {
      const what = 'A rebuilt MCP server refused its handshake';
      return this.#fail(server, visit, what, answer.error.message);
    }
    this.#state = { kind: 'live', server };
    if (unbuilt) return server;
    const code = handOver ? 'paired' : 'resurrected';
    const details = { part: 'mcp', action: 'rebuild', code, mcpSession: record.id } as const;
    settings.core.decisions.report(details, visit.caller, visit.req);
    return server;
  }
}
