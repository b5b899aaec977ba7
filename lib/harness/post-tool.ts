import { andThen, type Awaitable } from '../awaitable.js';
import {
  changeGates,
  type GateChanges,
  gateStateOf,
  type SessionCaller,
  writeSession,
} from '../registry/harness-sessions.js';
import type { Fields } from '../store/contract.js';
import { Call } from './call.js';
import type { Dialect, HookEvent } from './dialects/dialect.js';
import { effectOn } from './gates/effect.js';
import { foldersOf } from './gates/folders.js';
import { runKeyOf } from './gates/run-key.js';
import { fieldOf, finish } from './gates/transitions.js';
import type { HarnessSettings } from './options.js';
import type { SessionFields } from './session-record.js';

/** Opens the gates that a finished call has earned. */
export function settleGates(
  { core, gates }: HarnessSettings,
  dialect: Dialect,
  event: HookEvent & { phase: 'post' },
  caller: SessionCaller,
  seen: SessionFields,
): Awaitable<void> {
  const openable = gates.filter(({ openedBy }) => openedBy.length > 0);
  if (openable.length === 0) return undefined;
  const call = new Call(event, caller, seen);
  const key = runKeyOf(event, call, dialect);
  const folders = foldersOf(call, seen);

  function changesTo(fields: Fields): GateChanges {
    const changes: GateChanges = new Map();
    for (const gate of openable) {
      const field = fieldOf(gate, caller.agent);
      const state = gateStateOf(fields, field);
      const begun = state.runs?.find((run) => run.key === key);
      const opens = begun ?? effectOn(gate, call, folders)?.opens;
      if (!opens) continue;
      // Where nothing closes a gate, it does not matter when its prerequisite began.
      const counts = begun || gate.closedBy.length === 0;
      const run = begun ?? { ...opens, key };
      changes.set(
        field,
        counts ? finish(state, run, event.outcome, core.now()) : { ...state, miss: 'unseen' },
      );
    }
    return changes;
  }

  return changesTo(seen).size > 0 ? changeGates(core, caller, seen, changesTo) : undefined;
}

/** The nudge that waits for this session's model. Only one event gets it. */
export function takeNudge(
  { core }: HarnessSettings,
  caller: SessionCaller,
  { nudge }: SessionFields,
): Awaitable<string | undefined> {
  if (nudge === undefined) return undefined;
  const change = { when: { field: 'nudge', is: nudge }, remove: ['nudge'] };
  return andThen(writeSession(core, caller, change), ({ written }) =>
    written ? nudge : undefined,
  );
}
