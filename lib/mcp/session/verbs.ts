import { andThen, type Awaitable } from '../../awaitable.js';
import { ANONYMOUS } from '../../registry/credentials.js';
import type { Visit } from '../access/visit.js';
import { isRequest, type RpcRequest } from '../protocol/messages.js';
import type { Post } from '../protocol/parse.js';
import {
  NOT_ACCEPTABLE,
  Refusal,
  SESSION_NOT_FOUND,
  SESSION_REQUIRED,
  SHUTTING_DOWN,
  STORE_UNAVAILABLE,
  unsupportedVersion,
} from '../protocol/refusals.js';
import { acceptsStream } from '../protocol/reply.js';
import { SESSION_VERSIONS, sessionHeader, versionHeader } from '../protocol/versions.js';
import type { Services } from '../services.js';
import { serverOf } from './allocate.js';
import { listen } from './get-stream.js';
import { checkPairing } from './pairing.js';
import { serveRequests } from './requests.js';
import type { Session } from './session.js';
import { isCallEventId } from './streams.js';

const SESSION_ID = /^[\w-]{32}$/;

const STREAM_NOT_FOUND = new Refusal(
  400,
  'stream_not_found',
  'The stream that Last-Event-ID names is not held here. Make the call again.',
);

/** Serves a GET, a DELETE or a POST on a session that exists. */
export async function serveSession(
  services: Services,
  visit: Visit,
  post: Post | undefined,
): Promise<Refusal | undefined> {
  const session = await findSession(services, visit);
  if (session instanceof Refusal) return session;
  try {
    if (services.closed) return SHUTTING_DOWN;
    const version = versionHeader(visit.req);
    if (version && version !== session.fields.version && !SESSION_VERSIONS.includes(version)) {
      return unsupportedVersion(version);
    }
    const refusal = session.fields.pairs && (await checkPairing(services, session, visit));
    if (refusal) return refusal;
    if (session.ended) return SESSION_NOT_FOUND;
    if (post) return await servePost(services, session, visit, post);
    return await (visit.req.method === 'GET' ? serveGet : serveDelete)(services, session, visit);
  } finally {
    services.table.leave(session);
  }
}

function findSession({ settings, table }: Services, visit: Visit): Awaitable<Session | Refusal> {
  const id = sessionHeader(visit.req);
  if (id === undefined) return SESSION_REQUIRED;
  if (!SESSION_ID.test(id)) return SESSION_NOT_FOUND;
  const found = table.find(id, visit.caller.owner, visit);
  if (!settings.pairing || visit.mustPair) return found;
  // A client that began with no bearer may have been given one since.
  return andThen(found, (own) =>
    own === SESSION_NOT_FOUND ? table.find(id, ANONYMOUS, visit) : own,
  );
}

async function servePost(services: Services, session: Session, visit: Visit, post: Post) {
  const requests: RpcRequest[] = [];
  for (const message of post.messages) {
    if (isRequest(message)) requests.push(message);
    else if (!session.receive(message)) {
      const told = await services.relay.tell({ type: 'inbound', id: session.id, message });
      // An answer is no use to any server but the one that asked.
      if (!told && !('method' in message)) return STORE_UNAVAILABLE;
    }
  }
  if (requests.length > 0) return serveRequests(services, session, visit, requests, post.batch);
  visit.res.status(202).end();
  return undefined;
}

async function serveGet(services: Services, session: Session, visit: Visit) {
  const { req, res } = visit;
  if (!acceptsStream(req)) return NOT_ACCEPTABLE;
  const lastEventId = req.get('Last-Event-ID');
  if (isCallEventId(lastEventId)) {
    return session.streams.resume(res, lastEventId) ? undefined : STREAM_NOT_FOUND;
  }
  // Only a server sends updates. If there is no room for one, `notify` still reaches the stream.
  if (session.subscribed && !visit.mustPair) await serverOf(services, session, visit);
  if (session.ended) return SESSION_NOT_FOUND;
  await listen(services, session, visit, lastEventId);
  return undefined;
}

async function serveDelete({ table, relay }: Services, session: Session, { res }: Visit) {
  if (!(await table.records.delete(session))) return STORE_UNAVAILABLE;
  table.end(session, 'deleted');
  await relay.tell({ type: 'deleted', id: session.id });
  res.status(200).end();
  return undefined;
}
