import { randomBytes } from 'node:crypto';
import { z } from 'zod';
import type { Visit } from '../access/visit.js';
import {
  jsonOf,
  type Params,
  responseJson,
  resultJson,
  type RpcRequest,
} from '../protocol/messages.js';
import {
  invalidMessage,
  Refusal,
  SESSION_NOT_FOUND,
  STORE_UNAVAILABLE,
} from '../protocol/refusals.js';
import { Reply } from '../protocol/reply.js';
import type { Services } from '../services.js';
import { allocate, start } from './allocate.js';
import { cachedAnswer, keepAnswer } from './cached-answers.js';
import { withChangingLists } from './pairing-tools.js';
import { actAsProvisional } from './pairing.js';
import type { SessionFields } from './record.js';
import type { Session } from './session.js';

/** The harnesses send about 400. */
const MAX_HELLO_BYTES = 4096;

const HELLO_TOO_LARGE = new Refusal(
  413,
  'handshake_too_large',
  `The capabilities and client name in initialize are larger than ${MAX_HELLO_BYTES} bytes.`,
);

const helloSchema = z.object({
  protocolVersion: z.string(),
  capabilities: z.looseObject({}),
  clientInfo: z.looseObject({ name: z.string(), version: z.string() }),
});

/** Opens a new session, whatever stale id the request carries. */
export async function initialize(
  services: Services,
  visit: Visit,
  request: RpcRequest,
): Promise<Refusal | undefined> {
  const { settings, table } = services;
  const hello = helloOf(request.params);
  if (hello instanceof Refusal) return hello;

  const { mount, caller, mustPair } = visit;
  const fields: SessionFields = {
    mount,
    hello,
    ...(caller.session !== undefined && { session: caller.session }),
    ...(mustPair && {
      pairs: 1,
      until: settings.core.now() + settings.unauthenticatedMaxLifetimeMs,
    }),
  };
  const session = table.enter(randomBytes(24).toString('base64url'), caller.owner, fields);
  if (mustPair) actAsProvisional(visit, session);
  try {
    const json =
      (await answerFromCache(services, session, visit, request)) ??
      (await answerFromServer(services, session, visit, request));
    if (json instanceof Refusal) {
      table.end(session, 'failed');
      return json;
    }
    if (!session.ended) visit.res.setHeader('Mcp-Session-Id', session.id);
    new Reply(visit.res).answer(json);
    return undefined;
  } finally {
    table.leave(session);
  }
}

/** A session that starts this way is only a record, until a call needs a server. */
async function answerFromCache(
  { cache, table }: Services,
  session: Session,
  visit: Visit,
  { id, method }: RpcRequest,
): Promise<string | Refusal | undefined> {
  const result = cache && cachedAnswer(cache, session, visit, method);
  if (result === undefined) return undefined;
  const { fields } = session;
  const { protocolVersion: version } = JSON.parse(result) as { protocolVersion: string };
  session.fields = { ...fields, version, unbuilt: 1 };
  const stored = await table.records.create(session);
  if (stored !== 'full') return stored === 'stored' ? resultJson(id, result) : STORE_UNAVAILABLE;
  session.fields = fields;
  return undefined;
}

async function answerFromServer(
  services: Services,
  session: Session,
  visit: Visit,
  { id, method, params }: RpcRequest,
): Promise<string | Refusal> {
  const { cache, table } = services;
  const server = allocate(services, session, visit);
  if (server instanceof Refusal) return server;
  // A server keeps the client's description, so it gets the record's bounded one.
  const hello = { ...params, ...(JSON.parse(session.fields.hello) as Params) };
  const answered = await start(services, session, visit, hello, false);
  if (answered instanceof Refusal) return answered;
  if (session.ended) return SESSION_NOT_FOUND;
  // A client that has left never learns the id.
  if (answered.error || visit.res.destroyed) {
    table.end(session, 'failed');
    return responseJson(id, answered);
  }

  const outcome = session.provisional ? withChangingLists(answered.result) : answered;
  session.fields = { ...session.fields, version: String(answered.result.protocolVersion) };
  // With no record, the other instances would answer 404 and strand the client.
  if ((await table.records.create(session)) === 'unavailable') return STORE_UNAVAILABLE;
  if (cache) keepAnswer(cache, { session, visit, server }, method, outcome);
  return responseJson(id, outcome);
}

/** The part of `initialize` that the record keeps. */
function helloOf(params: Params | undefined): string | Refusal {
  const parsed = helloSchema.safeParse(params);
  if (!parsed.success) {
    return invalidMessage('initialize needs a protocolVersion, capabilities and a clientInfo');
  }
  const { name, version } = parsed.data.clientInfo;
  // A client's icons may be inlined, and a server can do without them.
  for (const hello of [parsed.data, { ...parsed.data, clientInfo: { name, version } }]) {
    const json = jsonOf(hello);
    if (json !== undefined && Buffer.byteLength(json) <= MAX_HELLO_BYTES) return json;
  }
  return HELLO_TOO_LARGE;
}
