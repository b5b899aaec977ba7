import { z } from 'zod';
import { idOf } from '../../registry/identity.js';
import { Refusal } from '../refusal.js';
import { toolNamed } from '../tools.js';
import type { Dialect, Phase } from './dialect.js';
import { cwdField, idField, inputField, inputOf, nameField, parsePayload } from './payload.js';

const OUTCOMES = new Map(
  Object.entries({
    success: 'success',
    ok: 'success',
    failure: 'failed',
    error: 'failed',
    denied: 'failed',
    unknown: 'unreported',
  } as const),
);

const sessionPayload = z.object({
  session_id: idField,
  agent_id: idField,
  harness: z.string().nullish(),
  cwd: cwdField,
});
const toolPayload = z.object({
  tool: nameField,
  input: inputField,
  call_id: idField,
  outcome: z.string().nullish(),
});

/** For any other harness. The route says which event it is. */
export function neutral(phase: Phase): Dialect {
  return {
    asks: false,
    pairsBy: 'tool',
    readsErrors: true,
    phaseOf: () => phase,
    read(payload) {
      const fields = parsePayload(sessionPayload, payload);
      const session = {
        harness: idOf(fields.harness?.trim().toLowerCase()),
        session: idOf(fields.session_id),
        agent: idOf(fields.agent_id),
        cwd: fields.cwd || undefined,
      };
      if (phase !== 'pre' && phase !== 'post') return { ...session, phase };

      const { tool, input, call_id: id, outcome: word } = parsePayload(toolPayload, payload);
      const event = { ...session, tool: toolNamed(tool), input: inputOf(input), callId: idOf(id) };
      if (phase === 'pre') return { ...event, phase };
      const outcome = OUTCOMES.get(word?.trim().toLowerCase() ?? 'unknown');
      if (outcome) return { ...event, phase, outcome };
      const known = [...OUTCOMES.keys()].join(', ');
      throw new Refusal('malformed_event', `The event's "outcome" is not one of ${known}.`);
    },
    answer(decision) {
      if (decision.action === 'allow') return { allow: true, hint: decision.nudge };
      return { allow: false, reason: decision.reason, hint: decision.hint };
    },
  };
}

/** The payload of `GET /check`, whose `input` is JSON. */
export function payloadOfQuery(query: URLSearchParams): unknown {
  const fields = Object.fromEntries(query);
  if (!fields.input) return { ...fields, input: undefined };
  try {
    return { ...fields, input: JSON.parse(fields.input) as unknown };
  } catch {
    throw new Refusal('malformed_event', `The event's "input" is not valid JSON.`);
  }
}
