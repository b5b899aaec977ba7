import { andThen, type Awaitable } from '../../awaitable.js';
import { admitCall } from '../access/attribution.js';
import type { Visit } from '../access/visit.js';
import { isCacheable } from '../answer-cache.js';
import type { CallContext } from '../call-context.js';
import {
  type Outcome,
  responseJson,
  resultJson,
  type RpcRequest,
  toolError,
} from '../protocol/messages.js';
import { Refusal } from '../protocol/refusals.js';
import { Reply, type ReplyStreams } from '../protocol/reply.js';
import { extraOf } from '../server/request-info.js';
import type { Services } from '../services.js';
import { SESSION_CHANGED, serverOf } from './allocate.js';
import { cachedAnswer, keepAnswer } from './cached-answers.js';
import type { LiveServer } from './live-server.js';
import { withPairingTools } from './pairing-tools.js';
import { answerPairing } from './pairing.js';
import { isPreference, recordPreference } from './preferences.js';
import type { Served, Session } from './session.js';

const MAX_CALLS = 256;

const TOO_MANY_CALLS = new Refusal(
  429,
  'too_many_calls',
  `This session has ${MAX_CALLS} calls running. Wait for one, or cancel it.`,
  { retryAfterMs: 1000 },
);

/** The JSON of an answer that needs no server, or the context in which to ask one. */
type Plan = string | CallContext;

/** Serves the requests of one POST. Nothing runs unless all of them may. */
export async function serveRequests(
  services: Services,
  session: Session,
  visit: Visit,
  requests: RpcRequest[],
  batch: boolean,
): Promise<Refusal | undefined> {
  if (session.callCount + requests.length > MAX_CALLS) return TOO_MANY_CALLS;
  const { bond } = session;
  session.waiting.push(...requests);
  try {
    const plans: Plan[] = [];
    for (const request of requests) plans.push(await planFor(services, session, visit, request));

    // One account's request must never reach a server that was built for another, or for none.
    const changed = () => session.bond !== bond || visit.mustPair !== session.provisional;
    const asked = requests.filter((_, index) => typeof plans[index] !== 'string');
    const needsServer = asked.length > 0;
    const server =
      needsServer && !changed() ? await readyServer(services, session, visit, asked) : undefined;
    if (server instanceof Refusal) return server;
    if (needsServer && (!server || changed())) return SESSION_CHANGED;

    const reply = new Reply(visit.res, streamsOf(session), batch ? requests.length : undefined);
    for (const [index, request] of requests.entries()) {
      const plan = plans[index]!;
      if (!session.proceed(request)) reply.answer(undefined);
      else if (typeof plan === 'string') reply.answer(plan);
      else call({ services, session, visit, server: server!, reply }, request, plan);
    }
    reply.wait();
    return undefined;
  } finally {
    for (const request of requests) session.proceed(request);
  }
}

/** The session's server, once it has caught up with the record and has no scope to ask for. */
async function readyServer(
  services: Services,
  session: Session,
  visit: Visit,
  requests: RpcRequest[],
): Promise<LiveServer | Refusal> {
  const server = await serverOf(services, session, visit);
  if (server instanceof Refusal) return server;
  await server.catchUp(session.fields, visit);
  for (const request of requests) {
    const refusal = await server.transport.checkScopes(request, visit.authInfo);
    if (refusal) return refusal;
  }
  return server;
}

function planFor(
  services: Services,
  session: Session,
  visit: Visit,
  request: RpcRequest,
): Awaitable<Plan> {
  const { id, method } = request;
  const own = session.fields.pairs && answerPairing(services, session, visit, request);
  if (own) return andThen(own, (outcome) => responseJson(id, outcome));

  const { cache, settings } = services;
  if (cache && method === 'ping') return resultJson(id, '{}');
  if (cache && isCacheable(request)) {
    const result = cachedAnswer(cache, session, visit, method);
    if (result !== undefined) return resultJson(id, result);
  }
  return andThen(admitCall(settings, visit, request, session.id), ({ context, refusal }) =>
    refusal === undefined ? context : responseJson(id, toolError(refusal)),
  );
}

interface Exchange extends Served {
  services: Services;
  reply: Reply;
}

function call(exchange: Exchange, request: RpcRequest, context: CallContext): void {
  const { services, session, visit, server, reply } = exchange;
  const extra = extraOf(visit, context);
  if (session.primed) {
    extra.closeSSEStream = () => reply.stream()?.disconnect();
    extra.closeStandaloneSSEStream = () => session.streams.pause();
  }
  server.transport.call(request, extra, {
    id: request.id,
    relate: (json) => reply.relate(json),
    settle(outcome) {
      services.table.use(session);
      if (!outcome) return reply.answer(undefined);
      void andThen(conclude(exchange, request, outcome), (concluded) =>
        reply.answer(responseJson(request.id, concluded)),
      );
    },
  });
}

/** What the router adds to an answer, or keeps of it, before the client sees it. */
function conclude(exchange: Exchange, request: RpcRequest, outcome: Outcome): Awaitable<Outcome> {
  const { services, session } = exchange;
  const { settings, table, cache } = services;
  const { method, params } = request;
  if (outcome.result && isPreference(request)) {
    return recordPreference(table, exchange, request).then((failed) => failed ?? outcome);
  }
  const addsTools = session.fields.pairs && method === 'tools/list' && !params?.cursor;
  const concluded = addsTools ? withPairingTools(settings, outcome) : outcome;
  if (cache && isCacheable(request)) keepAnswer(cache, exchange, method, concluded);
  return concluded;
}

/** Leaves the session's streams uncreated until a reply needs one. */
function streamsOf(session: Session): ReplyStreams {
  return { open: (res) => session.streams.open(res), ended: (log) => session.streams.ended(log) };
}
