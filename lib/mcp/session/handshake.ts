import { LRUCache } from 'lru-cache';
import { isClosed } from '../../http/closing.js';
import { Refusal, SHUTTING_DOWN, storeUnavailable } from '../../refusal.js';
import { tenantScopeOf } from '../../registry/caller.js';
import {
  invalidMessage,
  isObject,
  jsonOf,
  type Params,
  responseJson,
  resultJson,
  type RpcRequest,
} from '../protocol.js';
import { SERVER_FAILED, SESSION_NOT_FOUND } from '../refusals.js';
import { Reply } from '../reply.js';
import { chargeAllocation, isTooLate, type Visit } from '../visit.js';
import type { Answers } from './answers.js';
import type { Session } from './session.js';
import type { SessionTable } from './table.js';

/** The harnesses send about 400. */
const MAX_HELLO_BYTES = 4096;

/** Most records repeat a few handshakes, versions and paths, and can share one copy of each. */
const copies = new LRUCache<string, string>({ max: 128 });

const HELLO_TOO_LARGE = new Refusal(
  'handshake_too_large',
  `The capabilities and client name in initialize are larger than ${MAX_HELLO_BYTES} bytes.`,
);

/** Opens a new session, whatever stale id the request carries. */
export async function initialize(
  table: SessionTable,
  answers: Answers,
  visit: Visit,
  request: RpcRequest,
): Promise<Refusal | undefined> {
  const tooOften = await chargeAllocation(table.settings, visit);
  if (tooOften) return tooOften;
  const hello = helloOf(request.params);
  if (hello instanceof Refusal) return hello;
  if (isTooLate(table.settings, visit)) return SHUTTING_DOWN;

  const { mount, caller, res } = visit;
  const record = table.records.draft(visit, {
    mount: sharedCopy(mount),
    scope: tenantScopeOf(caller),
    hello: sharedCopy(hello),
    ...(caller.session !== undefined && { session: caller.session }),
    ...(caller.tenant !== undefined && { tenant: caller.tenant }),
    ...answers.pairing.begin(visit),
  });
  const session = table.enter(record, visit.caller);
  try {
    const json =
      (await answerFromCache(answers, session, visit, request)) ??
      (await answerFromServer(answers, session, visit, request));
    if (json instanceof Refusal) {
      // The app has heard of the session only if its factory was called.
      void (session.server || json === SERVER_FAILED
        ? session.end('failed')
        : session.close('failed'));
      return json;
    }
    if (!session.ended) res.setHeader('Mcp-Session-Id', record.id);
    new Reply(res).answer(json);
    return undefined;
  } finally {
    session.use();
    session.leave(visit);
  }
}

/** A session that starts this way is only a record, until a call needs a server. */
async function answerFromCache(
  answers: Answers,
  session: Session,
  visit: Visit,
  request: RpcRequest,
): Promise<string | Refusal | undefined> {
  const result = answers.cached(session, visit, request);
  if (result === undefined) return undefined;
  const { record } = session;
  const { fields } = record;
  const { protocolVersion: version } = JSON.parse(result) as { protocolVersion: string };
  record.fields = { ...fields, version: sharedCopy(version), unbuilt: 1 };
  const stored = await record.create(visit.tag);
  if (stored === 'stored') return resultJson(request.id, result);
  record.fields = fields;
  return stored === 'full' ? undefined : storeUnavailable();
}

async function answerFromServer(
  answers: Answers,
  session: Session,
  visit: Visit,
  request: RpcRequest,
): Promise<string | Refusal> {
  const { record } = session;
  // A server keeps the client's description, so it gets the record's bounded one.
  const hello = { ...request.params, ...(JSON.parse(record.fields.hello) as Params) };
  const opened = await session.servers.open(visit, hello);
  if (opened instanceof Refusal) return opened;
  const { server, answer } = opened;
  if (session.ended) return SESSION_NOT_FOUND;
  // A client that has left never learns the id.
  if (answer.error || isClosed(visit.res)) {
    void session.end('failed');
    return responseJson(request.id, answer);
  }

  record.fields = { ...record.fields, version: sharedCopy(String(answer.result.protocolVersion)) };
  // With no record, the other instances would answer 404 and strand the client.
  if ((await record.create(visit.tag)) === 'unavailable') return storeUnavailable();
  return answers.passOn(session, server, request, answer);
}

function sharedCopy(text: string): string {
  const copy = copies.get(text) ?? text;
  copies.set(text, copy);
  return copy;
}

/** The part of `initialize` that the record keeps. */
function helloOf(params: Params | undefined): string | Refusal {
  const { protocolVersion, capabilities, clientInfo: whole } = params ?? {};
  const { name, version } = isObject(whole) ? whole : {};
  const texts = [protocolVersion, name, version];
  if (!isObject(capabilities) || texts.some((text) => typeof text !== 'string')) {
    return invalidMessage('initialize needs a protocolVersion, capabilities and a clientInfo');
  }
  // A client's icons may be inlined, and a server can do without them.
  for (const clientInfo of [whole, { name, version }]) {
    const json = jsonOf({ protocolVersion, capabilities, clientInfo });
    if (json !== undefined && Buffer.byteLength(json) <= MAX_HELLO_BYTES) return json;
  }
  return HELLO_TOO_LARGE;
}
