import { failure, type Outcome, RpcCode, type RpcRequest } from '../protocol/messages.js';
import { extraOf } from '../server/request-info.js';
import { subscriptionField, subscriptionsOf } from './record.js';
import type { Served, Session } from './session.js';
import type { SessionTable } from './table.js';

const MAX_SUBSCRIPTION_BYTES = 16 * 1024;
/** What a subscription costs beyond its URI, so that short ones cannot outgrow the bound. */
const BYTES_PER_SUBSCRIPTION = 16;
const LEVELS = ['debug', 'info', 'notice', 'warning', 'error', 'critical', 'alert', 'emergency'];

const TOO_MANY_SUBSCRIPTIONS = failure(
  RpcCode.serverError,
  `This session's subscriptions would pass ${MAX_SUBSCRIPTION_BYTES} bytes. Unsubscribe from some.`,
);

const UNKNOWN_LEVEL = failure(
  RpcCode.invalidParams,
  `"level" must be one of ${LEVELS.join(', ')}.`,
);

/** Whether a rebuilt server would have to be told of this request. */
export function isPreference({ method, params }: RpcRequest): boolean {
  if (method === 'logging/setLevel') return isLevel(params?.level);
  const subscribes = method === 'resources/subscribe' || method === 'resources/unsubscribe';
  return subscribes && typeof params?.uri === 'string';
}

/** Keeps a provisional session's log level for the server that it gets when it pairs. */
export async function deferLevel(
  table: SessionTable,
  session: Session,
  level: unknown,
): Promise<Outcome> {
  if (!isLevel(level)) return UNKNOWN_LEVEL;
  await table.edit(session, { set: { level } });
  return { result: {} };
}

/** Records what the server has just accepted. Resolves to a failure if the record has no room. */
export async function recordPreference(
  table: SessionTable,
  { session, server, visit }: Served,
  { method, params = {} }: RpcRequest,
): Promise<Outcome | undefined> {
  const uri = params.uri as string;
  if (method === 'logging/setLevel') {
    server.level = params.level as string;
    await table.edit(session, { set: { level: server.level } });
  } else if (method === 'resources/unsubscribe') {
    server.subscriptions.delete(uri);
    await table.edit(session, { remove: [subscriptionField(uri)] });
  } else if (
    bytesOf(new Set([uri, ...subscriptionsOf(session.fields)])) <= MAX_SUBSCRIPTION_BYTES
  ) {
    server.subscriptions.add(uri);
    await table.edit(session, { set: { [subscriptionField(uri)]: 1 } });
  } else {
    await server.transport.ask('resources/unsubscribe', { uri }, extraOf(visit));
    return TOO_MANY_SUBSCRIPTIONS;
  }
  return undefined;
}

function isLevel(level: unknown): level is string {
  return LEVELS.includes(level as string);
}

function bytesOf(uris: Iterable<string>): number {
  let bytes = 0;
  for (const uri of uris) bytes += Buffer.byteLength(uri) + BYTES_PER_SUBSCRIPTION;
  return bytes;
}
