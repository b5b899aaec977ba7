import type { Awaitable } from '../../awaitable.js';
import { audienceOf, type Visit } from '../access/visit.js';
import type { Outcome, Params } from '../protocol/messages.js';
import { Refusal, SERVER_FAILED, SESSION_NOT_FOUND, unavailable } from '../protocol/refusals.js';
import { Lease } from '../server/lease.js';
import { Transport } from '../server/transport.js';
import type { Services } from '../services.js';
import { sendToListener } from './get-stream.js';
import { LiveServer } from './live-server.js';
import { pairingEdit } from './record.js';
import type { Bond, Session } from './session.js';
import { LIMIT_CODES, type Standing } from './slots.js';

export const SESSION_CHANGED = unavailable(
  'session_changed',
  "The session's server was replaced while this request waited. Send it again.",
);

/** Reserves a slot, evicting if the policy allows, and gives the session a server to start. */
export function allocate(
  services: Services,
  session: Session,
  visit: Visit,
  bond?: Bond,
): LiveServer | Refusal {
  const { settings, table, leases, cache, listChanged } = services;
  if (session.ended) return SESSION_NOT_FOUND;
  const reserved = table.slots.reserve(session, standingOf(visit, bond));
  if (reserved instanceof Refusal) return reserved;
  if (reserved.victim) {
    table.report(reserved.victim, LIMIT_CODES[reserved.limit!]);
    table.sleep(reserved.victim, 'evicted');
  }

  const transport = new Transport(session.id, {
    send: (json) => sendToListener(services, session, json),
    listChanged,
    closed() {
      if (session.server === server) table.sleep(session, 'closed');
    },
  });
  const server = new LiveServer(new Lease(settings, leases), transport, {
    provisional: visit.mustPair,
    audience: cache && audienceOf(visit),
    generation: cache?.generation ?? 0,
  });
  session.bind(bond);
  session.principal = visit.caller.principal;
  table.seat(session, server);
  return server;
}

/** Runs the factory and the handshake. A server that throws gives its slot back. */
export async function start(
  { settings, table }: Services,
  session: Session,
  visit: Visit,
  hello: Params,
  resurrected: boolean,
): Promise<Outcome | Refusal> {
  const server = session.server!;
  try {
    return await server.start(visit, hello, resurrected);
  } catch (error) {
    const what = 'Building an MCP server threw';
    settings.core.warnings.fault('server_failed', what, error, visit.req);
    if (session.server === server) table.sleep(session, 'failed');
    return SERVER_FAILED;
  }
}

/** The session's server, which is rebuilt once however many requests race for it. */
export function serverOf(
  services: Services,
  session: Session,
  visit: Visit,
): Awaitable<LiveServer | Refusal> {
  const { starting, server } = session;
  if (starting) return starting;
  const replaceable = server?.outdated && session.visits === 1 && server.transport.callCount === 0;
  if (server && !replaceable) return server;
  return rebuild(services, session, visit, session.bond);
}

/** Builds a server for the visit's caller from the record, after any build that is under way. */
export function rebuild(
  services: Services,
  session: Session,
  visit: Visit,
  bond: Bond | undefined,
): Promise<LiveServer | Refusal> {
  const starting = Promise.allSettled([session.starting])
    .then(() => replay(services, session, visit, bond))
    .finally(() => {
      if (session.starting === starting) session.starting = undefined;
    });
  return (session.starting = starting);
}

async function replay(services: Services, session: Session, visit: Visit, bond: Bond | undefined) {
  const { settings, table, limitAllocation } = services;
  const bondBefore = session.bond;
  // The app asked for this one, by announcing a list change.
  const renewal = session.server?.outdated && bond === bondBefore;
  const refusal = renewal ? undefined : await limitAllocation(visit);
  if (refusal || session.bond !== bondBefore) return refusal ?? SESSION_CHANGED;
  const server = allocate(services, session, visit, bond);
  if (server instanceof Refusal) return server;
  if (bond) void table.edit(session, pairingEdit(session.fields, bond.owner));

  const resurrected = session.fields.unbuilt === undefined;
  const hello = JSON.parse(session.fields.hello) as Params;
  const outcome = await start(services, session, visit, hello, resurrected);
  if (outcome instanceof Refusal) return outcome;
  if (outcome.result) {
    server.notify();
    await server.catchUp(session.fields, visit);
    if (!resurrected) await table.edit(session, { remove: ['unbuilt'] });
  }
  if (session.server !== server) return session.ended ? SESSION_NOT_FOUND : SESSION_CHANGED;
  if (outcome.error) {
    const what = 'A rebuilt MCP server refused its handshake';
    settings.core.warnings.fault('server_failed', what, outcome.error.message, visit.req);
    table.sleep(session, 'failed');
    return SERVER_FAILED;
  }
  if (resurrected) {
    const code = bond ? 'paired' : 'resurrected';
    const details = { part: 'mcp', action: 'rebuild', code, mcpSession: session.id } as const;
    settings.core.decisions.report(details, visit.caller, visit.req);
  }
  return server;
}

function standingOf({ caller: { principal }, mustPair }: Visit, bond: Bond | undefined): Standing {
  if (mustPair) return { kind: 'provisional' };
  if (principal === undefined) return { kind: 'anonymous' };
  return { kind: bond ? 'paired' : 'principal', principal };
}
