import type { Visit } from '../access/visit.js';
import { notificationJson } from '../protocol/messages.js';
import type { Change } from '../relay.js';
import type { Services } from '../services.js';
import { subscriptionField } from './record.js';
import type { Session } from './session.js';

/** Opens the session's GET stream here, in place of one on any instance. */
export async function listen(
  { table, relay }: Services,
  session: Session,
  visit: Visit,
  lastEventId: string | undefined,
): Promise<void> {
  session.streams.listen(visit.res, lastEventId);
  session.listener = session.listening ? visit : undefined;
  visit.res.on('close', () => {
    if (session.listener === visit) session.listener = undefined;
    table.settle(session);
  });
  await relay.tell({ type: 'listening', id: session.id, replaces: true });
}

/** Sends a message on the GET stream, wherever that is, or keeps it until one opens. */
export async function sendToListener(
  { relay }: Services,
  session: Session,
  json: string,
): Promise<void> {
  await (session.streams.send(json) ?? relay.tell({ type: 'seeking', id: session.id }));
}

/** Tells the sessions that listen here, awake or asleep. Each instance does so for its own. */
export function announceToSessions({ table }: Services, change: Change): void {
  const json =
    change.kind === 'resource'
      ? notificationJson('notifications/resources/updated', { uri: change.uri })
      : notificationJson(`notifications/${change.kind}/list_changed`);
  for (const { streamsIfAny: streams, fields, provisional } of table.held.values()) {
    if (change.kind === 'resource' && (provisional || !fields[subscriptionField(change.uri)]))
      continue;
    if (streams?.hasListened) void streams.send(json);
  }
}
