import { tokenOwner } from '../../registry/credentials.js';
import { principalOwner } from '../../store/owner.js';
import { applyGrant, verify } from '../access/bearer.js';
import { reportRefusal, type Visit } from '../access/visit.js';
import {
  failure,
  isList,
  notificationJson,
  type Outcome,
  RpcCode,
  type RpcRequest,
  toolError,
  toolText,
} from '../protocol/messages.js';
import { Refusal, SESSION_NOT_FOUND } from '../protocol/refusals.js';
import type { Services } from '../services.js';
import { rebuild } from './allocate.js';
import { sendToListener } from './get-stream.js';
import { CONNECT, DISCONNECT, LISTS, tokenOf } from './pairing-tools.js';
import { deferLevel } from './preferences.js';
import type { Session } from './session.js';

const MAX_GUESSES = 5;
const MUST_PAIR = `This session is not connected to an account. Ask the user for a token, and call ${CONNECT} with it.`;

/** Whatever credentials the request brought, an unpaired session acts for nobody. */
export function actAsProvisional(visit: Visit, { owner }: Session): void {
  visit.caller = { ...visit.caller, principal: undefined, owner };
  visit.authInfo = undefined;
  visit.mustPair = true;
}

/** Settles whom a visit to a pairing session acts for. The bound token is checked each time. */
export async function checkPairing(
  services: Services,
  session: Session,
  visit: Visit,
): Promise<Refusal | undefined> {
  const { bond, fields } = session;
  // A request that strayed to another instance has made the record provisional.
  if (bond && fields.until !== undefined) void services.table.edit(session, { remove: ['until'] });
  if (bond && !visit.mustPair) {
    return visit.caller.owner === bond.owner ? undefined : SESSION_NOT_FOUND;
  }
  if (bond) {
    const grant = await verify(services.settings, bond.token, visit.req);
    if (grant instanceof Refusal) return grant;
    if (session.bond !== bond) return checkPairing(services, session, visit);
    if (grant && grant.principal === bond.principal) {
      visit.caller = { ...visit.caller, principal: bond.principal, owner: bond.owner };
      applyGrant(visit, bond.token, grant);
      return undefined;
    }
    reportRefusal(services.settings, visit, 'token_revoked');
    await unpair(services, session, visit);
  } else if (session.fields.until === undefined) {
    await becomeProvisional(services, session);
  }
  actAsProvisional(visit, session);
  return undefined;
}

/** The router's own answer to a request on a pairing session. Undefined leaves it to the server. */
export function answerPairing(
  services: Services,
  session: Session,
  visit: Visit,
  { method, params }: RpcRequest,
): Outcome | Promise<Outcome> | undefined {
  if (method === 'tools/call' && params?.name === CONNECT) {
    return connect(services, session, visit, params.arguments);
  }
  if (method === 'tools/call' && params?.name === DISCONNECT) {
    return disconnect(services, session, visit);
  }
  if (!visit.mustPair || isList(method) || method === 'ping') return undefined;
  // A client sets its log level as part of connecting.
  if (method === 'logging/setLevel') return deferLevel(services.table, session, params?.level);
  reportRefusal(services.settings, visit, 'pairing_required');
  return method === 'tools/call' ? toolError(MUST_PAIR) : failure(RpcCode.serverError, MUST_PAIR);
}

async function connect(services: Services, session: Session, visit: Visit, input: unknown) {
  const { settings, table } = services;
  const token = tokenOf(input);
  if (!token) return toolError(`Call ${CONNECT} with the user's token, as { "token": "…" }.`);

  // Counted before it is checked, so that guesses made at once cannot pass the limit together.
  const counted = table.records.edit(session, { add: { guesses: 1 } });
  const guessHere = session.fields.guesses!;
  if (Math.max(guessHere, Number((await counted)?.guesses ?? 0)) > MAX_GUESSES) {
    reportRefusal(settings, visit, 'too_many_guesses');
    return toolError(
      'Too many wrong tokens. The user must reconnect this MCP server to try again.',
    );
  }
  const grant = await verify(settings, token, visit.req);
  if (grant === undefined) {
    reportRefusal(settings, visit, 'invalid_token');
    return toolError('That token is not valid. Ask the user for a new one.');
  }
  await table.records.edit(session, { add: { guesses: -1 } });
  if (grant instanceof Refusal) return toolError(grant.message);

  const { principal } = grant;
  // The same owner as harnessGuard sees for a shared key in a header.
  const owner = principal === undefined ? tokenOwner(token) : principalOwner(principal);
  const paired = { ...visit, caller: { ...visit.caller, principal, owner } };
  applyGrant(paired, token, grant);
  const server = await rebuild(services, session, paired, { token, principal, owner });
  if (server instanceof Refusal) {
    reportRefusal(settings, paired, server.code);
    return toolError(server.message);
  }
  await table.edit(session, { remove: ['until'] });
  announceLists(services, session);
  return toolText('Connected. List the tools again to see what this account can use.');
}

async function disconnect(services: Services, session: Session, visit: Visit) {
  if (session.bond) await unpair(services, session, { ...visit });
  return toolText('Disconnected.');
}

async function unpair(services: Services, session: Session, visit: Visit): Promise<void> {
  const { settings, table } = services;
  table.closeServer(session, 'replaced');
  actAsProvisional(visit, session);
  await becomeProvisional(services, session);
  announceLists(services, session);
  // With no record to come back from, the session lasts only while it has a server.
  if (!settings.resurrects) await rebuild(services, session, visit, undefined);
}

function becomeProvisional({ settings, table }: Services, session: Session): Promise<void> {
  const until = settings.core.now() + settings.unauthenticatedMaxLifetimeMs;
  return table.edit(session, { set: { until } });
}

function announceLists(services: Services, session: Session): void {
  for (const list of LISTS) {
    void sendToListener(services, session, notificationJson(`notifications/${list}/list_changed`));
  }
}
