import { Refusal, SHUTTING_DOWN, storeUnavailable } from '../../refusal.js';
import { bearerOf } from '../../registry/credentials.js';
import { type CallContext, extraOf } from '../call-context.js';
import { Charge } from '../charge.js';
import { PublishingBudget } from '../instances.js';
import type { McpSettings } from '../options.js';
import {
  type Answer,
  isList,
  isRequest,
  jsonOf,
  type Post,
  refusedCall,
  responseJson,
  resultJson,
  type RpcRequest,
  SESSION_VERSIONS,
} from '../protocol.js';
import {
  NOT_ACCEPTABLE,
  refusalJson,
  SERVER_FAILED,
  SESSION_CHANGED,
  SESSION_NOT_FOUND,
  unsupportedVersion,
} from '../refusals.js';
import { acceptsStream, PRIME_AFTER_MS, Reply } from '../reply.js';
import { reportRefusal, sessionHeader, versionHeader, type Visit } from '../visit.js';
import { isCallEventId } from './call-event-ids.js';
import { initialize } from './handshake.js';
import { Lists } from './lists.js';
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

/** The JSON of an answer that needs no server, or what has been paid to ask one. */
type Plan = string | Charge;

/** Serves the protocol versions up to 2025-11-25, in which a client opens a session. */
export class SessionEra {
  readonly #pairing: Pairing | undefined;
  readonly #lists = new Lists();
  readonly #publishing: PublishingBudget;

  constructor(
    private readonly settings: McpSettings,
    private readonly table: SessionTable,
  ) {
    this.#publishing = new PublishingBudget(settings);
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
      if (this.settings.core.draining && !helpsRunningWork(this.settings, session, visit, post)) {
        return SHUTTING_DOWN;
      }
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
    await this.#pairing?.review(session, listener);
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
      if (subscriber) await session.serverFor(visit);
      await streams.subscribe();
      if (session.ended) return SESSION_NOT_FOUND;
      await streams.get.listen(visit, lastEventId);
      const server = this.#lists.inDoubt(session).length > 0 && (await session.serverFor(visit));
      if (server && !(server instanceof Refusal)) this.#checkLists(session, server, visit);
    }
    // The session may have ended or changed hands, or a shutdown begun, while the stream opened.
    if (session.ended || session.access !== access) await streams.hangUp();
    else if (this.settings.core.draining) await streams.letGoOfReaders();
    return undefined;
  }

  async #post(session: Session, visit: Visit, { messages, batch }: Post) {
    const requests: RpcRequest[] = [];
    for (const message of messages) {
      if (isRequest(message)) {
        requests.push(message);
        const edits = isPreference(message);
        const refusal = edits && (await this.#publishing.charge(visit, session.record.bytes));
        if (refusal) return refusal;
      } else if (!session.receive(message)) {
        const refusal = await this.#publishing.charge(
          visit,
          Buffer.byteLength(jsonOf(message) ?? ''),
        );
        if (refusal) return refusal;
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
    const { res, authInfo } = visit;
    const { streams } = session;
    const waitMs = streams.primed ? PRIME_AFTER_MS : undefined;
    const reply = new Reply(
      res,
      () => streams.calls.open(res, requests),
      batch ? requests.length : undefined,
    );
    // A request with scopes may yet need a 403, which no client takes from a stream.
    if (!authInfo) reply.wait(waitMs);
    const server = asked.length > 0 ? await this.#readyServer(session, visit, asked) : undefined;
    // A client that has left with no event id could never learn that its call had run.
    if (server instanceof Refusal || (res.destroyed && !reply.streaming)) {
      for (const plan of plans) if (typeof plan !== 'string') plan.refund();
      if (!(server instanceof Refusal)) return undefined;
      if (!reply.streaming) return server;
      reportRefusal(this.settings, visit, server.code);
      for (const { id } of requests) reply.answer(refusalJson(id, server));
      return undefined;
    }

    visit.running = reply;
    for (const [index, request] of requests.entries()) {
      const plan = plans[index]!;
      if (!session.proceed(request)) reply.answer(undefined);
      else if (typeof plan === 'string') reply.answer(plan);
      else this.#call({ session, server: server!, visit, reply }, request, plan.context);
    }
    if (authInfo) reply.wait(waitMs);
    if (server) this.#checkLists(session, server, visit);
    return undefined;
  }

  /** The session's server, once it has caught up with the record and has no scope to ask for. */
  async #readyServer(session: Session, visit: Visit, requests: RpcRequest[]) {
    // One account's request must never reach a server that was built for another, or for none.
    if (session.access !== visit.access) return SESSION_CHANGED;
    const server = await session.serverFor(visit);
    if (server instanceof Refusal) return server;
    if (server.access !== visit.access) return SESSION_CHANGED;
    // A cancel, or an answer to the server's question, may come by way of another instance.
    await session.streams.subscribe();
    await server.catchUp(session.record.fields, visit);
    try {
      for (const request of requests) {
        const refusal = await server.transport.checkScopes(request, visit.authInfo);
        if (refusal) return refusal;
      }
    } catch (error) {
      this.settings.core.warnings.fault('server_failed', 'A scope check threw', error, visit.req);
      return SERVER_FAILED;
    }
    return session.access === visit.access ? server : SESSION_CHANGED;
  }

  async #plan(session: Session, visit: Visit, request: RpcRequest): Promise<Plan> {
    const { id } = request;
    const own = this.#pairing && (await this.#pairing.answer(session, visit, request));
    if (own) return responseJson(id, own);
    const cached = this.table.reuse?.answerInSession(session, visit, request);
    if (cached !== undefined) {
      this.#lists.note(session, request, cached);
      return resultJson(id, cached);
    }
    const charge = new Charge(this.settings, visit, request);
    const paid = await charge.pay(session.record.id);
    return paid ? charge : responseJson(id, refusedCall(request, charge.refusal!));
  }

  #checkLists(session: Session, server: SessionServer, visit: Visit): void {
    void this.#lists.check(session, async (method) => {
      const answer = await server.transport.ask(method, {}, extraOf(visit));
      return this.#pairing?.amend(session, { method }, answer) ?? answer;
    });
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
      this.table.reuse?.keepFromSession(session, server.stamp!, request, answer);
      const list = isList(request.method) ? jsonOf(answer.result) : undefined;
      if (list) this.#lists.note(session, request, list);
      reply.answer(list ? resultJson(request.id, list) : responseJson(request.id, answer));
    };
    server.transport.call(request, extra, {
      id: request.id,
      relate: (json) => reply.relate(json),
      settle(answer) {
        session.use();
        session.closeOutgoing();
        if (!answer) return reply.answer(undefined);
        if (answer.error || !isPreference(request)) return conclude(answer);
        void server.remember(session, visit, request).then((failed) => conclude(failed ?? answer));
      },
    });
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
