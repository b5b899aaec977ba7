import { audienceOf, type Visit } from '../access/visit.js';
import type { AnswerCache } from '../answer-cache.js';
import type { Outcome } from '../protocol/messages.js';
import type { Served, Session } from './session.js';

export function cachedAnswer(
  cache: AnswerCache,
  session: Session,
  visit: Visit,
  method: string,
): string | undefined {
  // A server from before a list change may be the one that changed.
  if (session.server && session.server.builtFor.generation !== cache.generation) return undefined;
  return cache.get(keyOf(session, audienceOf(visit), method));
}

export function keepAnswer(
  cache: AnswerCache,
  { session, visit, server }: Served,
  method: string,
  outcome: Outcome,
): void {
  const { audience, generation } = server.builtFor;
  // A refreshed token may have other scopes than the server was built under.
  if (audience !== audienceOf(visit)) return;
  cache.keep(keyOf(session, audience, method), outcome, generation);
}

function keyOf({ fields }: Session, audience: string, method: string): string {
  return `${method} ${fields.pairs ?? 0} ${audience} ${fields.hello}`;
}
