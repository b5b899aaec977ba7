import { Refusal, SHUTTING_DOWN, storeUnavailable } from '../../refusal.js';
import { bearerOf } from '../../registry/credentials.js';
import { PublishingBudget } from '../instances.js';
import type { McpSettings } from '../options.js';
import { Pairing } from '../pairing/pairing.js';
import { isRequest, type Post, type RpcRequest, SESSION_VERSIONS } from '../protocol.js';
import { NOT_ACCEPTABLE, SESSION_NOT_FOUND, unsupportedVersion } from '../refusals.js';
import { acceptsStream } from '../reply.js';
import { isTooLate, reportRefusal, sessionHeader, versionHeader, type Visit } from '../visit.js';
import { Answers } from './answers.js';
import { isCallEventId } from './call-event-ids.js';
import { initialize } from './handshake.js';
import { Posts } from './posts.js';
import { subscriptionsOf } from './session-server.js';
import type { Session } from './session.js';
import type { SessionTable } from './table.js';

const SESSION_ID = /^[\w-]{32}$/;

const SESSION_REQUIRED = new Refusal(
  'session_required',
  'Send initialize first, then the Mcp-Session-Id header that it returns.',
);

/** Serves the protocol versions up to 2025-11-25, in which a client opens a session. */
export class SessionEra {
  readonly pairing: Pairing;
  readonly #answers: Answers;
  readonly #posts: Posts;
  readonly #publishing: PublishingBudget;

  constructor(
    private readonly settings: McpSettings,
    private readonly table: SessionTable,
  ) {
    this.#publishing = new PublishingBudget(settings);
    this.pairing = new Pairing(settings, table);
    this.#answers = new Answers(this.pairing);
    this.#posts = new Posts(settings, this.#answers, this.#publishing);
  }

  open(visit: Visit, request: RpcRequest): Promise<Refusal | undefined> {
    return initialize(this.table, this.#answers, visit, request);
  }

  /** Serves a GET, a DELETE or a POST on a session that exists. */
  async serve(visit: Visit, post: Post | undefined): Promise<Refusal | undefined> {
    const id = sessionHeader(visit.req);
    if (id === undefined) return SESSION_REQUIRED;
    if (!SESSION_ID.test(id)) return SESSION_NOT_FOUND;
    const session = await this.pairing.find(id, visit);
    if (session instanceof Refusal) return session;
    try {
      if (
        isTooLate(this.settings, visit) &&
        !helpsRunningWork(this.settings, session, visit, post)
      ) {
        return SHUTTING_DOWN;
      }
      const agreed = session.record.fields.version;
      const version = versionHeader(visit.req);
      if (version && version !== agreed && !SESSION_VERSIONS.includes(version)) {
        return unsupportedVersion(version);
      }
      const refusal = await this.pairing.admit(session, visit);
      if (refusal) return refusal;
      if (session.ended) return SESSION_NOT_FOUND;
      session.caller = visit.caller;
      if (post) return await this.#posts.serve(session, visit, post);
      if (visit.req.method === 'DELETE') return await serveDelete(session, visit);
      return (
        (await this.#publishing.charge(visit, session.record.bytes)) ??
        (await this.#get(session, visit))
      );
    } finally {
      session.use();
      session.leave(visit);
    }
  }

  /** Checks the tokens behind an open GET stream again, since they may have been revoked. */
  async review(session: Session, listener: Visit): Promise<void> {
    const { settings } = this;
    const token = bearerOf(listener.req);
    const grant = token && (await settings.checkBearer?.(token, listener.req));
    const { get } = session.streams;
    // A client whose token has only been refreshed opens the stream again with the new one.
    if (grant instanceof Refusal && grant.status < 500 && get.visit === listener) {
      reportRefusal(settings, listener, grant.code);
      await get.hangUp();
    }
    await this.pairing.review(session, listener);
  }

  async #get(session: Session, visit: Visit): Promise<Refusal | undefined> {
    const { req, res, access } = visit;
    const { streams, record } = session;
    if (!acceptsStream(req)) return NOT_ACCEPTABLE;
    const lastEventId = req.get('Last-Event-ID');
    if (isCallEventId(lastEventId)) {
      const name = await streams.calls.resume(res, lastEventId);
      if (typeof name !== 'string') return name;
      await streams.tell({ type: 'resumed', name });
    } else {
      // Only a server sends updates. If there is no room for one, `notify` still reaches the stream.
      const subscriber = access.kind !== 'provisional' && subscriptionsOf(record.fields).length > 0;
      if (subscriber) await session.servers.serverFor(visit);
      await streams.subscribe();
      if (session.ended) return SESSION_NOT_FOUND;
      await streams.get.listen(visit, lastEventId);
      const { lists } = this.#answers;
      const server = lists.inDoubt(session).length > 0 && (await session.servers.serverFor(visit));
      if (server && !(server instanceof Refusal)) void lists.check(session, server, visit);
    }
    // The session may have ended or changed hands, or a shutdown begun, while the stream opened.
    if (session.ended || session.access !== access) await streams.hangUp();
    else if (this.settings.core.draining) await streams.letGoOfReaders();
    return undefined;
  }
}

/** While the registry drains, it serves only what the calls and tasks that are running need. */
function helpsRunningWork(
  { core }: McpSettings,
  { server }: Session,
  { req }: Visit,
  post: Post | undefined,
): boolean {
  if (req.method === 'GET') return !core.store.shared && isCallEventId(req.get('Last-Event-ID'));
  const requests = post?.messages.filter(isRequest) ?? [];
  return requests.every(({ method }) => server && method.startsWith('tasks/'));
}

async function serveDelete(session: Session, { res }: Visit): Promise<Refusal | undefined> {
  if (!(await session.record.delete())) return storeUnavailable();
  void session.end('deleted');
  await session.streams.tell({ type: 'deleted' });
  res.status(200).end();
  return undefined;
}
