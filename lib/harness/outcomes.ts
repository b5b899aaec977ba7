import { hash } from 'node:crypto';
import { Refusal } from '../refusal.js';
import { type Call, callOf } from './call.js';
import type { Outcome } from './dialects/dialect.js';
import type { ToolEvent } from './event.js';
import { effectOn } from './gates/effect.js';
import { close, finish, missOf } from './gates/gate.js';
import { fieldOf, gateStateOf } from './gates/stored.js';
import type { HarnessSettings } from './options.js';
import { type GateChanges, NO_MARKS, type Session, type SessionCaller } from './sessions.js';
import { commandIn } from './tools.js';

/** Opens the gates whose prerequisite a finished call was, or shuts them if it failed. */
export async function applyOutcome(
  { core, sessions, gates }: HarnessSettings,
  event: ToolEvent & { outcome: Outcome },
  caller: SessionCaller,
  seen: Session,
): Promise<Refusal | undefined> {
  const openable = gates.filter(({ openedBy }) => openedBy.length > 0);
  if (openable.length === 0) return undefined;
  const call = callOf(event, caller, seen);
  if (call instanceof Refusal) return call;
  const key = runKeyOf(event, call);
  if (key instanceof Refusal) return key;
  const { outcome } = event;
  const marks = outcome === 'failed' ? await sessions.marksOf(caller) : NO_MARKS;

  const changesTo = (session: Session) => {
    const changes: GateChanges = new Map();
    for (const gate of openable) {
      const field = fieldOf(gate, caller.agent);
      const state = gateStateOf(session, field);
      const begun = state.runs?.find((run) => run.key === key);
      const opens = begun ?? effectOn(gate, call)?.opens;
      if (!opens) continue;
      const closable = gate.closedBy.length > 0;
      const ended = finish(gate, state, begun ?? { ...opens, key }, outcome, core.now());
      if (closable && missOf(opens, outcome) === 'failed') {
        const shut = close(ended, marks(gate.name, field), () => `a failed run of "${opens.by}"`);
        changes.set(field, { ...shut, miss: 'failed' });
      } else {
        // Where nothing closes a gate, it does not matter when its prerequisite began.
        changes.set(field, closable && !begun ? { ...state, miss: 'unseen' } : ended);
      }
    }
    return changes;
  };
  await sessions.changeGates(caller, seen, changesTo);
  return undefined;
}

export function pairsByTool({ dialect, callId }: ToolEvent): boolean {
  return dialect.pairsBy === 'tool' && callId === undefined;
}

/** What ties a call's post-tool event to its pre-tool event. It keeps none of the input. */
export function runKeyOf(event: ToolEvent, call: Call): string | Refusal {
  if (event.callId !== undefined) return event.callId;
  const { caller, server, tool, input, paths } = call;
  // A person may edit what a write puts in its file before it runs.
  const subject = call.kind === 'shell' ? commandIn(input) : call.kind === 'write' ? paths : input;
  const traits = [caller.agent, server, tool, pairsByTool(event) ? undefined : subject];
  try {
    return hash('sha256', JSON.stringify(traits), 'base64url');
  } catch {
    return new Refusal('event_too_large', "The tool's input is nested too deeply.");
  }
}
