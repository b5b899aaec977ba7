import { z } from 'zod';
import { idOf } from '../../registry/identity.js';
import type { Tool } from '../tools.js';
import type { Dialect, HookEvent, Outcome, Phase, ToolEvent } from './dialect.js';
import {
  cwdField,
  idField,
  inputField,
  inputOf,
  isObject,
  nameField,
  parsePayload,
} from './payload.js';

const sessionPayload = z.object({ session_id: idField, agent_id: idField, cwd: cwdField });
const toolPayload = sessionPayload.extend({
  tool_name: nameField,
  tool_input: inputField,
  tool_use_id: idField,
});

export interface NativeHarness {
  name: string;
  events: Record<string, Phase>;
  toolOf(name: string, payload: Record<string, unknown>): Tool;
  outcomeOf(event: ToolEvent, payload: Record<string, unknown>): Outcome;
}

/** The three harnesses name their events and tools differently, in one shape of payload. */
export function nativeReader(native: NativeHarness): Pick<Dialect, 'phaseOf' | 'read' | 'pairsBy'> {
  const harness = native.name;
  const phases = new Map(
    Object.entries(native.events).map(([name, phase]) => [name.toLowerCase(), phase]),
  );
  return {
    pairsBy: 'input',
    phaseOf(payload, eventHeader) {
      const name = (isObject(payload) ? payload.hook_event_name : undefined) ?? eventHeader;
      const key = typeof name === 'string' ? name.trim().toLowerCase() : '';
      return key === '' ? undefined : (phases.get(key) ?? 'other');
    },
    read(payload, phase) {
      if (phase !== 'pre' && phase !== 'post') {
        const { session_id, agent_id, cwd } = parsePayload(sessionPayload, payload);
        const [session, agent] = [idOf(session_id), idOf(agent_id)];
        return { phase, harness, session, agent, cwd: cwd || undefined };
      }
      const fields = parsePayload(toolPayload, payload);
      const whole = payload as Record<string, unknown>;
      const event: HookEvent = {
        phase: 'pre',
        harness,
        session: idOf(fields.session_id),
        agent: idOf(fields.agent_id),
        cwd: fields.cwd || undefined,
        tool: native.toolOf(fields.tool_name, whole),
        input: inputOf(fields.tool_input),
        callId: idOf(fields.tool_use_id),
      };
      return phase === 'pre' ? event : { ...event, phase, outcome: native.outcomeOf(event, whole) };
    },
  };
}
