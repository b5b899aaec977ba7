import { Refusal, storeUnavailable } from '../../refusal.js';
import { bearerOf } from '../../registry/credentials.js';
import { type CallContext, chargeCall, extraOf } from '../call-context.js';
import type { McpSettings } from '../options.js';
import {
  type Answer,
  isRequest,
  type Post,
  responseJson,
  resultJson,
  type RpcRequest,
  SESSION_VERSIONS,
  toolError,
} from '../protocol.js';
import {
  NOT_ACCEPTABLE,
  SESSION_CHANGED,
  SESSION_NOT_FOUND,
  SHUTTING_DOWN,
  unsupportedVersion,
} from '../refusals.js';
import { acceptsStream, PRIME_AFTER_MS, Reply } from '../reply.js';
import { reportRefusal, sessionHeader, versionHeader, type Visit } from '../visit.js';
import { isCallEventId } from './call-streams.js';
import { initialize } from './handshake.js';
import { Pairing } from './pairing.js';
import { isPreference, type SessionServer, subscriptionsOf } from './session-server.js';
import type { Session } from './session.js';
import type { SessionTable } from './table.js';

const SESSION_ID = /^[\w-]{32}$/;
const MAX_CALLS = 256;

const SESSION_REQUIRED = new Refusal(
  'session_required',
  'Send initialize first, then the Mcp-Session-Id header that it returns.',
);

const TOO_MANY_CALLS = new Refusal(
  'too_many_calls',
  `This session has ${MAX_CALLS} calls running. Wait for one, or cancel it.`,
  { retryAfterMs: 1000 },
);

/** The JSON of an answer that needs no server, or the context in which to ask one. */
type Plan = string | CallContext;

/** Serves the protocol versions up to 2025-11-25, in which a client opens a session. */
export class SessionEra {
  readonly #pairing: Pairing | undefined;

  constructor(
    private readonly settings: McpSettings,
    private readonly table: SessionTable,
  ) {
    if (settings.pairing) this.#pairing = new Pairing(settings, table);
  }

  open(visit: Visit, request: RpcRequest): Promise<Refusal | undefined> {
    return initialize(this.table, this.#pairing, visit, request);
  }

  /** Serves a GET, a DELETE or a POST on a session that exists. */
  async serve(visit: Visit, post: Post | undefined): Promise<Refusal | undefined> {
    const id = sessionHeader(visit.req);
    if (id === undefined) return SESSION_REQUIRED;
    if (!SESSION_ID.test(id)) return SESSION_NOT_FOUND;
    const session = await (this.#pairing ?? this.table).find(id, visit);
    if (session instanceof Refusal) return session;
    try {
      if (this.table.builds.stopped) return SHUTTING_DOWN;
      const { version: agreed, pairs } = session.record.fields;
      const version = versionHeader(visit.req);
      if (version && version !== agreed && !SESSION_VERSIONS.includes(version)) {
        return unsupportedVersion(version);
      }
      if (pairs && !this.#pairing) return SESSION_NOT_FOUND;
      const refusal = pairs && (await this.#pairing!.admit(session, visit));
      if (refusal) return refusal;
      if (session.ended) return SESSION_NOT_FOUND;
      session.caller = visit.caller;
      if (post) return await this.#post(session, visit, post);
      return await (visit.req.method === 'GET' ? serveGet : serveDelete)(session, visit);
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
    await this.#pairing?.review(session, listener);
  }

  async #post(session: Session, visit: Visit, { messages, batch }: Post) {
    const requests: RpcRequest[] = [];
    for (const message of messages) {
      if (isRequest(message)) requests.push(message);
      else if (!session.receive(message)) {
        const told = await session.streams.tell({ type: 'inbound', message });
        // An answer is no use to any server but the one that asked.
        if (!told && !('method' in message)) return storeUnavailable();
      }
    }
    if (requests.length === 0) return void visit.res.status(202).end();
    if (session.callCount + requests.length > MAX_CALLS) return TOO_MANY_CALLS;
    for (const request of requests) session.expect(request);
    try {
      return await this.#run(session, visit, requests, batch);
    } finally {
      for (const request of requests) session.proceed(request);
    }
  }

  /** Runs the requests of one POST. Nothing runs unless all of them may. */
  async #run(session: Session, visit: Visit, requests: RpcRequest[], batch: boolean) {
    const plans: Plan[] = [];
    for (const request of requests) plans.push(await this.#plan(session, visit, request));
    const asked = requests.filter((_, index) => typeof plans[index] !== 'string');
    const server = asked.length > 0 ? await readyServer(session, visit, asked) : undefined;
    if (server instanceof Refusal) return server;

    const { streams } = session;
    const reply = new Reply(
      visit.res,
      (res) => streams.calls.open(res, requests),
      batch ? requests.length : undefined,
    );
    for (const [index, request] of requests.entries()) {
      const plan = plans[index]!;
      if (!session.proceed(request)) reply.answer(undefined);
      else if (typeof plan === 'string') reply.answer(plan);
      else this.#call({ session, server: server!, visit, reply }, request, plan);
    }
    reply.wait(streams.primed ? PRIME_AFTER_MS : undefined);
    return undefined;
  }

  async #plan(session: Session, visit: Visit, request: RpcRequest): Promise<Plan> {
    const { id } = request;
    const own = this.#pairing && (await this.#pairing.answer(session, visit, request));
    if (own) return responseJson(id, own);
    const cached = this.table.reuse?.answerInSession(session, visit, request);
    if (cached !== undefined) return resultJson(id, cached);
    const charged = await chargeCall(this.settings, visit, request, session.record.id);
    return 'refusal' in charged ? responseJson(id, toolError(charged.refusal)) : charged;
  }

  #call(
    {
      session,
      server,
      visit,
      reply,
    }: { session: Session; server: SessionServer; visit: Visit; reply: Reply },
    request: RpcRequest,
    context: CallContext,
  ): void {
    const extra = extraOf(visit, context);
    if (session.streams.primed) {
      extra.closeSSEStream = () => reply.stream()?.reader.stop();
      extra.closeStandaloneSSEStream = () => void session.streams.getIfAny?.hangUp();
    }
    const conclude = (given: Answer) => {
      const answer = this.#pairing?.amend(session, request, given) ?? given;
      const { reuse } = this.table;
      if (reuse?.mayKeep(server.stamp!, visit, request)) {
        reuse.keepFromSession(session, server.stamp!, request, answer);
      }
      reply.answer(responseJson(request.id, answer));
    };
    server.transport.call(request, extra, {
      id: request.id,
      relate: (json) => reply.relate(json),
      settle(answer) {
        session.use();
        if (!answer) return reply.answer(undefined);
        if (answer.error || !isPreference(request)) return conclude(answer);
        void server.remember(session, visit, request).then((failed) => conclude(failed ?? answer));
      },
    });
  }
}

/** The session's server, once it has caught up with the record and has no scope to ask for. */
async function readyServer(session: Session, visit: Visit, requests: RpcRequest[]) {
  // One account's request must never reach a server that was built for another, or for none.
  if (session.access !== visit.access) return SESSION_CHANGED;
  const server = await session.serverFor(visit);
  if (server instanceof Refusal) return server;
  if (server.access !== visit.access) return SESSION_CHANGED;
  // A cancel, or an answer to the server's question, may come by way of another instance.
  await session.streams.subscribe();
  await server.catchUp(session.record.fields, visit);
  for (const request of requests) {
    const refusal = await server.transport.checkScopes(request, visit.authInfo);
    if (refusal) return refusal;
  }
  return session.access === visit.access ? server : SESSION_CHANGED;
}

async function serveGet(session: Session, visit: Visit): Promise<Refusal | undefined> {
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
    if (subscriber) await session.serverFor(visit);
    await streams.subscribe();
    if (session.ended) return SESSION_NOT_FOUND;
    await streams.get.listen(visit, lastEventId);
  }
  // The session may have ended, or changed hands, while the stream was opening.
  if (session.ended || session.access !== access) await streams.hangUp();
  return undefined;
}

async function serveDelete(session: Session, { res }: Visit): Promise<Refusal | undefined> {
  if (!(await session.record.delete())) return storeUnavailable();
  void session.end('deleted');
  await session.streams.tell({ type: 'deleted' });
  res.status(200).end();
  return undefined;
}
