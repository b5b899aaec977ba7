import { authenticate } from '../access/bearer.js';
import { reportRefusal, type Visit } from '../access/visit.js';
import type { Services } from '../services.js';
import { checkPairing } from './pairing.js';
import { REVIEW_MS } from './record-store.js';
import type { Session } from './session.js';

/**
 * A stream or a call can outlast the checks that its request passed: its token may be revoked, and
 * news that its session has ended on another instance may be lost.
 */
export function reviewIfDue(services: Services, session: Session, now: number): void {
  if (now - session.reviewedAt < REVIEW_MS) return;
  session.reviewedAt = now;
  void review(services, session);
}

async function review(services: Services, session: Session): Promise<void> {
  const { table } = services;
  const state = await table.records.peek(session);
  if (state === 'deleted' || state === 'ended') return table.end(session, state);
  if (session.listener) await reviewListener(services, session, session.listener);
}

async function reviewListener(services: Services, session: Session, listener: Visit) {
  const { settings, table } = services;
  const refusal = await authenticate(settings, { ...listener });
  // A client whose token has only been refreshed opens the stream again with the new one.
  if (refusal?.status === 401 && session.listener === listener) {
    reportRefusal(settings, listener, refusal.code);
    session.streams.pause();
  }
  if (!session.bond) return;
  await checkPairing(services, session, { ...listener, mustPair: true });
  table.settle(session);
}
