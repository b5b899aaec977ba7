import type { Caller } from '../registry/caller.js';
import type { Snapshot } from '../registry/core.js';
import { ownerMarkOf, readOwnerMarks } from '../registry/gate-marks.js';
import type { HarnessSessionState } from '../registry/harness-state.js';
import { agentsOf, gateStateOf, listSessions, readSession } from '../registry/harness-sessions.js';
import type { Fields } from '../store/contract.js';
import { fieldOf, openingOf } from './gates/transitions.js';
import type { HarnessSettings } from './options.js';
import type { SessionFields } from './session-record.js';

const MAX_LISTED_SESSIONS = 1000;

interface StoredSession {
  owner: string;
  session: string;
  fields: SessionFields;
}

/** The caller's session, or where it names none, all of the caller's sessions. */
export async function statesOf(settings: HarnessSettings, caller: Caller) {
  const { core } = settings;
  const { owner, session } = caller;
  if (session === undefined) {
    return describeAll(settings, await listSessions(core, owner, MAX_LISTED_SESSIONS));
  }
  const fields = await readSession(core, { ...caller, session });
  return describeAll(settings, fields ? [{ owner, session, fields }] : []);
}

/** Each guard of a registry adds the gates that it knows to the one list of sessions. */
export async function reportSessions(settings: HarnessSettings, { harness }: Snapshot) {
  const stored = await listSessions(settings.core, undefined, harness.entries);
  const states = await describeAll(settings, stored);
  const keyOf = ({ owner, session }: HarnessSessionState) => JSON.stringify([owner, session]);
  const listed = new Map(harness.sessions.map((state) => [keyOf(state), state]));
  for (const state of states) {
    const known = listed.get(keyOf(state))?.openGates;
    const names = new Set(known?.map(({ name }) => name));
    if (known) known.push(...state.openGates.filter(({ name }) => !names.has(name)));
    else harness.sessions.push(state);
  }
}

async function describeAll(settings: HarnessSettings, sessions: StoredSession[]) {
  const marks = new Map<string, Fields | undefined>();
  for (const { owner } of sessions) {
    if (!marks.has(owner)) marks.set(owner, await readOwnerMarks(settings.core, owner));
  }
  return sessions.map((stored) => describe(settings, stored, marks.get(stored.owner)));
}

function describe(
  { core, gates, windowMs }: HarnessSettings,
  { owner, session, fields }: StoredSession,
  marks: Fields | undefined,
): HarnessSessionState {
  const openGates = gates.flatMap((gate) => {
    const { name, scope } = gate;
    const agents = new Set(['', ...(scope === 'agent' ? agentsOf(fields, name) : [])]);
    return [...agents].flatMap((agent) => {
      const state = gateStateOf(fields, fieldOf(gate, agent));
      const opened = openingOf(gate, state, ownerMarkOf(marks, name), windowMs, core.now());
      if (!opened) return [];
      return { name, agent: agent || undefined, openedAt: opened.at, openedBy: opened.by };
    });
  });
  const { harness, cwd, startedAt, endedAt, checkedAt, checkedTool, lastBlock } = fields;
  return {
    owner,
    session,
    harness,
    cwd,
    startedAt,
    endedAt: endedAt || undefined,
    openGates,
    lastCheck: checkedAt === undefined ? undefined : { at: checkedAt, tool: checkedTool! },
    lastBlock: lastBlock ? (JSON.parse(lastBlock) as HarnessSessionState['lastBlock']) : undefined,
    blockCount: fields.blockCount ?? 0,
  };
}
