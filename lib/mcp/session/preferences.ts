import { failure, type Outcome, RpcCode, type RpcRequest } from '../protocol/messages.js';
import type { LiveServer } from './live-server.js';
import { subscriptionField, subscriptionsOf } from './record.js';
import type { Session } from './session.js';
import type { SessionTable } from './table.js';

const MAX_SUBSCRIPTION_BYTES = 16 * 1024;
/** What a subscription costs beyond its URI, so that short ones cannot outgrow the bound. */
const BYTES_PER_SUBSCRIPTION = 16;
const MAX_LEVEL_LENGTH = 16;

const TOO_MANY_SUBSCRIPTIONS = failure(
  RpcCode.serverError,
  `This session's subscriptions would pass ${MAX_SUBSCRIPTION_BYTES} bytes. Unsubscribe from some.`,
);

const PREFERENCES = new Map([
  ['logging/setLevel', 'level'],
  ['resources/subscribe', 'uri'],
  ['resources/unsubscribe', 'uri'],
]);

/** Whether a rebuilt server would have to be told of this request. */
export function isPreference({ method, params }: RpcRequest): boolean {
  const parameter = PREFERENCES.get(method);
  return parameter !== undefined && typeof params?.[parameter] === 'string';
}

/** Records what the server has just accepted. Resolves to a failure if the record has no room. */
export async function recordPreference(
  table: SessionTable,
  session: Session,
  server: LiveServer,
  { method, params = {} }: RpcRequest,
): Promise<Outcome | undefined> {
  const uri = params.uri as string;
  if (method === 'logging/setLevel') {
    server.level = (params.level as string).slice(0, MAX_LEVEL_LENGTH);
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
    await server.transport.ask('resources/unsubscribe', { uri }, {});
    return TOO_MANY_SUBSCRIPTIONS;
  }
  return undefined;
}

function bytesOf(uris: Iterable<string>): number {
  let bytes = 0;
  for (const uri of uris) bytes += Buffer.byteLength(uri) + BYTES_PER_SUBSCRIPTION;
  return bytes;
}
