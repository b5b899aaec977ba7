import { Refusal } from '../../refusal.js';
import { budgetOwnerOf, type Caller, tenantScopeOf } from '../../registry/caller.js';
import type { SessionName } from '../../registry/core.js';
import { reaches } from '../../store/owner.js';
import { Crowd } from '../crowd.js';
import type { Notice } from '../instances.js';
import type { McpSettings } from '../options.js';
import { notificationJson } from '../protocol.js';
import { SESSION_NOT_FOUND } from '../refusals.js';
import type { Reuse } from '../reuse/reuse.js';
import type { Builds } from '../server.js';
import type { Visit } from '../visit.js';
import { hasListener } from './get-stream.js';
import { REVIEW_MS, type SessionRecord, SessionRecords } from './record.js';
import { subscriptionField, subscriptionsOf } from './session-server.js';
import { Session, type SessionHost } from './session.js';
import { Slots } from './slots.js';

/** Which sessions this instance holds: how one is found, and when time or the app ends one. */
export class SessionTable implements SessionHost {
  readonly slots: Slots<Session>;
  readonly records: SessionRecords;
  readonly #held = new Map<string, Session>();
  readonly #reviewedAt = new WeakMap<Session, number>();
  /** Sessions with an open stream and no server. */
  readonly #sleepers = new Crowd<Session>();

  constructor(
    readonly settings: McpSettings,
    readonly builds: Builds,
    readonly reuse: Reuse | undefined,
  ) {
    this.slots = new Slots(settings);
    this.records = new SessionRecords(settings);
  }

  get(id: string): Session | undefined {
    return this.#held.get(id);
  }

  /** Holds the record's session and enters it. The caller must leave it. */
  enter(record: SessionRecord, caller: Caller): Session {
    const held = this.#held.get(record.id);
    if (held) return held.enter();
    const session = new Session(this, record, caller);
    this.#held.set(record.id, session);
    this.#reviewedAt.set(session, session.usedAt);
    return session.enter();
  }

  /** Enters the session, if this caller has one with that id on this path, in this tenant. */
  async find(id: string, visit: Visit, caller = visit.caller): Promise<Session | Refusal> {
    const known = this.#held.get(id);
    if (known && !belongs(known.record, caller, visit)) return SESSION_NOT_FOUND;
    if (known) this.#expire(known);
    if (known && this.#held.has(id)) return this.#confirm(known.enter(), visit);

    const record = await this.records.find(visit, caller.owner, id);
    if (record instanceof Refusal) return record;
    if (!belongs(record, caller, visit)) return SESSION_NOT_FOUND;
    const session = this.enter(record, caller);
    if (record.fields.until === undefined) return session;
    // Finding it gave the record a full lifetime, which a provisional one must not keep.
    this.#expire(session);
    if (!session.ended) return this.#confirm(session, visit);
    await record.delete();
    return SESSION_NOT_FOUND;
  }

  /** Lets go of a session that holds nothing here, and caps those that hold only a stream. */
  settle(session: Session): void {
    const { server, ended, busy, streams, record } = session;
    if (this.#held.get(record.id) !== session) return;
    this.#sleepers.delete(session);
    if (ended || !(server || busy || streams.open)) {
      this.#held.delete(record.id);
      return streams.unsubscribe();
    }
    if (server || streams.open) void streams.subscribe();
    if (server || busy) return;
    this.#sleepers.add(session, budgetOwnerOf(session.caller));
    if (this.#sleepers.size <= this.settings.maxServerlessStreams) return;
    void this.#sleepers.evict().streams.hangUp();
  }

  /** Applies the clocks. `review` is called about once a minute for each open GET stream. */
  sweep(review: (session: Session, listener: Visit) => Promise<void>): void {
    const now = this.settings.core.now();
    for (const session of this.#held.values()) {
      this.#expire(session);
      session.streams.sweep();
      if (session.ended || now - this.#reviewedAt.get(session)! < REVIEW_MS) continue;
      this.#reviewedAt.set(session, now);
      void this.#review(session, review);
    }
  }

  /** Tells the sessions that listen here, awake or asleep. Each instance does so for its own. */
  announce(notice: Notice): void {
    const json =
      notice.kind === 'resource'
        ? notificationJson('notifications/resources/updated', { uri: notice.uri })
        : notificationJson(`notifications/${notice.kind}/list_changed`);
    for (const { streams, record, access } of this.#held.values()) {
      const wanted =
        notice.kind !== 'resource' ||
        (access.kind !== 'provisional' && record.fields[subscriptionField(notice.uri)]);
      if (wanted && streams.getIfAny?.isLatest) void streams.get.send(json);
    }
  }

  async endSession(ended: SessionName): Promise<void> {
    const ending = [...this.#held.values()].filter(({ access, record }) => {
      const { owner, tenant } =
        access.kind === 'paired' ? access.caller : { ...record.fields, owner: record.owner };
      const named = owner === ended.owner && record.fields.session === ended.session;
      return named && reaches(ended.tenant, tenant);
    });
    await Promise.all([
      ...ending.flatMap((session) => [session.end('ended'), session.record.delete()]),
      this.records.noteEnding(ended),
    ]);
  }

  async closeAll(): Promise<void> {
    await Promise.all([...this.#held.values()].map((session) => session.end('shutdown')));
  }

  /** Applies the two clocks: a provisional session's lifetime, and any other's idle time. */
  #expire(session: Session): void {
    const { core, idleTtlMs } = this.settings;
    const { server, busy, access, record } = session;
    const { fields } = record;
    const now = core.now();
    if (access.kind === 'provisional') {
      // With no deadline, it has paired on another instance, or was paired here and is asleep.
      if (fields.until === undefined && server && !busy) session.sleep('replaced');
      if (fields.until === undefined || now < fields.until) return;
      session.reportEviction('expired');
      return void session.end('expired');
    }
    const overdueMs = now - session.usedAt - idleTtlMs;
    if (!server || busy || overdueMs < 0) return;
    if (hasListener(fields) && subscriptionsOf(fields).length > 0) {
      if (session.streams.getIfAny?.visit) return session.use();
      // The instance that has the stream says so at each review.
      if (overdueMs < 2 * REVIEW_MS) return;
    }
    session.reportEviction('idle');
    session.sleep('idle');
  }

  /** A stream or a call can outlast the checks that its request passed, and news can be lost. */
  async #review(session: Session, review: (session: Session, listener: Visit) => Promise<void>) {
    const { record, streams } = session;
    const state = await record.peek();
    if (state === 'deleted' || state === 'ended') return session.end(state);
    const listener = streams.getIfAny?.visit;
    if (!listener) return;
    if (subscriptionsOf(record.fields).length > 0) {
      session.use();
      void streams.tell({ type: 'listening' });
    }
    await review(session, listener);
  }

  /** The store has the last word on an ending. While it is down, a held session goes on. */
  async #confirm(session: Session, { tag }: Visit): Promise<Session | Refusal> {
    const state = await session.record.refresh();
    if (state === 'deleted' || state === 'ended') void session.end(state);
    else if (state === 'absent' && !this.#outlivesRecord(session)) void session.end('deleted');
    if (session.ended) return SESSION_NOT_FOUND;
    if (state === 'absent') await session.record.create(tag);
    return session;
  }

  /** A record can be pushed out, or lost in a restart of the store, while its session is in use. */
  #outlivesRecord({ server, usedAt }: Session): boolean {
    const { core, idleTtlMs, resurrectTtlMs } = this.settings;
    return server !== undefined || core.now() - usedAt < Math.min(idleTtlMs, resurrectTtlMs);
  }
}

function belongs({ owner, fields }: SessionRecord, caller: Caller, { mount }: Visit): boolean {
  const inScope = fields.scope === undefined || fields.scope === tenantScopeOf(caller);
  return owner === caller.owner && fields.mount === mount && inScope;
}
