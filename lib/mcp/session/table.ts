import { andThen, type Awaitable } from '../../awaitable.js';
import type { Visit } from '../access/visit.js';
import type { McpSettings } from '../options.js';
import { type Refusal, SESSION_NOT_FOUND, STORE_UNAVAILABLE } from '../protocol/refusals.js';
import { Recency } from '../recency.js';
import type { Relay } from '../relay.js';
import type { McpCloseReason } from '../server/factory.js';
import { SessionRecords } from './record-store.js';
import type { Edit, SessionFields } from './record.js';
import { Session } from './session.js';
import { Slots } from './slots.js';

/** The sessions that this instance holds, and every way in which one leaves. */
export class SessionTable {
  readonly held = new Map<string, Session>();
  readonly slots: Slots<Session>;
  readonly records: SessionRecords;
  /** Sessions with a GET stream and no server. */
  readonly #sleepers = new Recency<Session>();

  constructor(
    private readonly settings: McpSettings,
    private readonly relay: Relay,
  ) {
    this.slots = new Slots(settings);
    this.records = new SessionRecords(settings);
  }

  /** Starts a visit, which keeps the session from eviction until `leave`. */
  enter(id: string, owner: string, fields: SessionFields): Session {
    const session = this.held.get(id) ?? new Session(id, owner, fields, this.settings.core.now());
    this.held.set(id, session);
    session.visits += 1;
    return session;
  }

  /** Enters the session, if this owner has one with that id on this path. */
  find(id: string, owner: string, { mount }: Visit): Awaitable<Session | Refusal> {
    const known = this.held.get(id);
    if (known) {
      if (known.owner !== owner || known.fields.mount !== mount) return SESSION_NOT_FOUND;
      this.expire(known);
      if (this.held.has(id)) return this.#confirm(this.enter(id, owner, known.fields));
    }
    return andThen(this.records.find(owner, id, mount), (fields) => {
      if (fields === 'gone') return SESSION_NOT_FOUND;
      if (fields === 'unavailable') return STORE_UNAVAILABLE;
      const session = this.enter(id, owner, fields);
      if (fields.until === undefined) return session;
      // Finding it gave the record a full lifetime, which a provisional one must not keep.
      this.expire(session);
      if (!session.ended) return this.#confirm(session);
      return andThen(this.records.delete(session), () => SESSION_NOT_FOUND);
    });
  }

  leave(session: Session): void {
    session.visits -= 1;
    this.use(session);
    this.settle(session);
  }

  use(session: Session): void {
    session.usedAt = this.settings.core.now();
    session.sought = false;
    this.slots.use(session);
  }

  /** Stores an edit, and tells the instances that hold the session too. */
  async edit(session: Session, edit: Edit): Promise<void> {
    const fields = await this.records.edit(session, edit);
    if (fields) await this.relay.tell({ type: 'record', id: session.id, fields });
  }

  /** Closes the session's server and forgets its token. The next request rebuilds it. */
  sleep(session: Session, reason: McpCloseReason): void {
    if (!this.settings.resurrects) return this.end(session, reason);
    this.closeServer(session, reason);
    this.settle(session);
  }

  /** Drops all that this instance holds of the session, but not its record. */
  end(session: Session, reason: McpCloseReason): void {
    session.ended = true;
    this.closeServer(session, reason);
    session.streamsIfAny?.stopListening();
    this.settle(session);
  }

  /** Applies the two clocks: a provisional session's lifetime, and any other's idle time. */
  expire(session: Session): void {
    const { core, idleTtlMs } = this.settings;
    const now = core.now();
    if (session.provisional) {
      const { until } = session.fields;
      // With no deadline, it has paired on another instance, or was paired here and is asleep.
      if (until === undefined && session.server && !session.busy) this.sleep(session, 'replaced');
      if (until === undefined || now < until) return;
      this.report(session, 'expired');
      this.end(session, 'expired');
    } else if (session.server && !session.busy) {
      if (session.listening && session.subscribed) return this.use(session);
      if (now - session.usedAt < idleTtlMs || this.#awaitsListener(session)) return;
      this.report(session, 'idle');
      this.sleep(session, 'idle');
    }
  }

  /** Lets go of a session that holds nothing here, and caps those that hold only a GET stream. */
  settle(session: Session): void {
    if (!session.ended && (session.server || session.visits > 0)) return;
    if (session.listening) {
      this.#sleepers.use(session);
      if (this.#sleepers.size <= this.settings.maxServerlessStreams) return;
      const oldest = this.#sleepers.oldest()!;
      this.#sleepers.delete(oldest);
      oldest.streams.stopListening();
      return this.settle(oldest);
    }
    this.#sleepers.delete(session);
    if (this.held.get(session.id) === session) this.held.delete(session.id);
  }

  /** Gives the session a server whose slot is reserved. */
  seat(session: Session, server: Session['server']): void {
    const before = session.server;
    session.server = server;
    this.#sleepers.delete(session);
    void before?.close('replaced');
  }

  /** Reports an eviction in the name of the session's holder. */
  report(session: Session, code: string): void {
    const holder = { principal: session.principal, session: session.fields.session };
    const details = {
      part: 'mcp',
      action: 'evict',
      code: code as never,
      mcpSession: session.id,
    } as const;
    this.settings.core.decisions.report(details, holder);
  }

  closeServer(session: Session, reason: McpCloseReason): void {
    const { server } = session;
    session.server = undefined;
    session.bind(undefined);
    this.slots.release(session);
    void server?.close(reason);
    session.streamsIfAny?.shrink();
  }

  /** The store has the last word on an ending. While it is down, a held session goes on. */
  #confirm(session: Session): Awaitable<Session | Refusal> {
    return andThen(this.records.refresh(session), (state) => {
      if (state === 'deleted' || state === 'ended') this.end(session, state);
      else if (state === 'absent' && !this.#outlivesRecord(session)) this.end(session, 'deleted');
      if (session.ended) return SESSION_NOT_FOUND;
      return state === 'absent' ? andThen(this.records.create(session), () => session) : session;
    });
  }

  /** A record can be pushed out, or lost in a restart of the store, while its session is in use. */
  #outlivesRecord({ server, usedAt }: Session): boolean {
    const { core, idleTtlMs, resurrectTtlMs } = this.settings;
    return server !== undefined || core.now() - usedAt < Math.min(idleTtlMs, resurrectTtlMs);
  }

  /** A subscriber's GET stream may be on another instance, which has until the next sweep to say. */
  #awaitsListener(session: Session): boolean {
    if (!this.settings.core.store.shared || session.sought || !session.subscribed) return false;
    session.sought = true;
    void this.relay.tell({ type: 'seeking', id: session.id });
    return true;
  }
}
