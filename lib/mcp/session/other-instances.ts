import type { SessionNews } from '../relay.js';
import type { Services } from '../services.js';
import { adopt } from './record-store.js';

/** Acts on what another instance says of a session that this one holds too. */
export function hearOfSession({ table, relay }: Services, news: SessionNews): void {
  const { id } = news;
  const session = table.held.get(id);
  if (!session) return;

  switch (news.type) {
    case 'deleted':
      return table.end(session, 'deleted');
    case 'record':
      adopt(session, news.fields);
      if (!session.starting) void session.server?.catchUp(session.fields);
      return;
    case 'inbound':
      return void session.receive(news.message);
    case 'seeking':
      if (session.listening) void relay.tell({ type: 'listening', id, replaces: false });
      return;
    case 'listening': {
      if (news.replaces) session.streamsIfAny?.stopListening();
      if (session.subscribed) table.use(session);
      const messages = session.streamsIfAny?.takeBacklog() ?? [];
      if (messages.length > 0) void relay.tell({ type: 'outbound', id, messages });
      return;
    }
    case 'outbound':
      if (!session.streamsIfAny?.hasListened) return;
      for (const json of news.messages) void session.streams.send(json);
  }
}
