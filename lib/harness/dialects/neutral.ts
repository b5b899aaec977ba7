import { Refusal } from '../../refusal.js';
import { COMMON_FIELDS, type Dialect, type Outcome, type Payload } from './dialect.js';

const OUTCOMES = new Map<string, Outcome>([
  ['success', 'success'],
  ['ok', 'success'],
  ['failure', 'failed'],
  ['error', 'failed'],
  ['denied', 'failed'],
  ['unknown', 'unreported'],
]);

/** For any other harness. The route says which event it is. */
export const neutral: Dialect = {
  fields: { ...COMMON_FIELDS, harness: 'harness', tool: 'tool', input: 'input', callId: 'call_id' },
  asks: false,
  pairsBy: 'tool',

  outcomeOf(_call, { outcome }) {
    const word = outcome ?? 'unknown';
    const known = typeof word === 'string' && OUTCOMES.get(word.trim().toLowerCase());
    if (known) return known;
    const words = [...OUTCOMES.keys()].join(', ');
    return new Refusal('malformed_event', `The event's "outcome" is not one of ${words}.`);
  },

  answer(decision) {
    if (decision.action === 'allow') return { allow: true, hint: decision.nudge };
    return { allow: false, reason: decision.reason, hint: decision.hint };
  },
};

/** The payload of `GET /check`, whose `input` is JSON. */
export function payloadOfQuery(query: URLSearchParams): Payload | Refusal {
  const fields = Object.fromEntries(query);
  try {
    return { ...fields, input: fields.input ? (JSON.parse(fields.input) as unknown) : undefined };
  } catch {
    return new Refusal('malformed_event', `The event's "input" is not valid JSON.`);
  }
}
