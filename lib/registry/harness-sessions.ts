import { andThen, type Awaitable } from '../awaitable.js';
import { type Change, type Fields, StoreUnavailableError } from '../store/contract.js';
import type { Caller } from './caller.js';
import type { Core } from './core.js';

export const SESSION_IDLE_MS = 24 * 3_600_000;
const MAX_AGENT_GATES = 256;
/** Names and states together. An ordinary gate takes about 150 characters. */
const MAX_AGENT_GATES_LENGTH = 64 * 1024;
/** Each lost race is another writer's win, so this many writers of one session all get through. */
const MAX_ATTEMPTS = 128;
const KEY_PREFIX = 'session:';
const GATE_PREFIX = 'gate:';
/** No gate's name holds a tab. */
const AGENT_SEPARATOR = '\t';

export type SessionCaller = Caller & { session: string };

/** Why a run of a gate's prerequisite does not count. */
export type Miss = 'failed' | 'unproven' | 'unreported' | 'unclear' | 'stale' | 'unseen';

/** A prerequisite that has begun, and what it `needs` of its outcome to open the gate. */
export interface Run {
  key: string;
  by: string;
  needs: 'success' | 'no-failure' | 'unproven' | 'unclear' | 'stale';
}

/** One gate of a session, or of one agent in it. */
export interface GateState {
  changedAt?: number;
  opened?: { at: number; by: string } | undefined;
  runs?: Run[];
  miss?: Miss | undefined;
  /** The owner's mark that stood when the gate was last closed, and so no longer opens it. */
  spentMark?: string | undefined;
}

/** New states, by `gateField`. */
export type GateChanges = Map<string, GateState>;

/** `agent` is given for a gate of one agent, and is empty for the main one. */
export function gateField(gate: string, agent?: string): string {
  return agent === undefined ? GATE_PREFIX + gate : GATE_PREFIX + gate + AGENT_SEPARATOR + agent;
}

export function gateStateOf(fields: Fields, field: string): GateState {
  const json = fields[field];
  return json === undefined ? {} : (JSON.parse(json as string) as GateState);
}

/** The agents that have their own state of this gate. */
export function agentsOf(fields: Fields, gate: string): string[] {
  const prefix = gateField(gate, '');
  const names = Object.keys(fields).filter((name) => name.startsWith(prefix));
  return names.map((name) => name.slice(prefix.length));
}

export function readSession(core: Core, caller: SessionCaller): Awaitable<Fields | undefined> {
  return core.harnessRecords.read(caller.owner, KEY_PREFIX + caller.session, core.now());
}

export async function listSessions(core: Core, owner: string | undefined, limit: number) {
  const records = await core.harnessRecords.list(owner, limit, core.now());
  return records
    .filter(({ key }) => key.startsWith(KEY_PREFIX))
    .map(({ owner, key, fields }) => ({ owner, session: key.slice(KEY_PREFIX.length), fields }));
}

/** Applies a change and restarts the idle time. Gives the fields as they then stand. */
export function writeSession(
  core: Core,
  { owner, session }: SessionCaller,
  { when, remove, set, add }: Pick<Change, 'when' | 'remove' | 'set' | 'add'>,
): Awaitable<{ written: boolean; fields: Fields }> {
  const change = { when, remove, set, add, ttlMs: SESSION_IDLE_MS, session };
  const result = core.harnessRecords.write(owner, KEY_PREFIX + session, change, core.now());
  return andThen(result, (written) => {
    if (written.outcome === 'full') throw new StoreUnavailableError('The store is full.');
    return { written: written.outcome === 'written', fields: written.fields ?? {} };
  });
}

/**
 * Changes a session's gates atomically. `change` sees the gates as they stand, and runs again if
 * another request changes them first.
 */
export function changeGates(
  core: Core,
  caller: SessionCaller,
  lastSeen: Fields,
  change: (fields: Fields) => GateChanges,
): Awaitable<void> {
  function attempt(fields: Fields, attempts: number): Awaitable<void> {
    if (attempts > MAX_ATTEMPTS) throw new StoreUnavailableError('The session is too busy.');
    const retry = (current: Fields) => attempt(current, attempts + 1);
    const { revision } = fields;
    if (typeof revision !== 'number') {
      const created = writeSession(core, caller, { add: { revision: 0 } });
      return andThen(created, (result) => retry(result.fields));
    }

    const changes = change(fields);
    const set: Record<string, string> = {};
    const changedAt = core.now();
    for (const [field, state] of changes) set[field] = JSON.stringify({ ...state, changedAt });
    const written = writeSession(core, caller, {
      when: { field: 'revision', is: revision },
      remove: surplusAgentGates(fields, set),
      set,
      add: { revision: changes.size > 0 ? 1 : 0 },
    });
    return andThen(written, (result) => (result.written ? undefined : retry(result.fields)));
  }
  return attempt(lastSeen, 1);
}

/** Agent ids are the client's to invent, so the longest unchanged give way, and are shut. */
function surplusAgentGates(fields: Fields, changed: Fields): string[] | undefined {
  const agentGates = (source: Fields) =>
    Object.keys(source).filter((field) => field.includes(AGENT_SEPARATOR));
  if (agentGates(changed).length === 0) return undefined;

  const all = { ...fields, ...changed };
  const lengthOf = (field: string) => field.length + (all[field] as string).length;
  const gates = agentGates(all);
  let length = gates.reduce((sum, field) => sum + lengthOf(field), 0);
  const fits = (count: number) => count <= MAX_AGENT_GATES && length <= MAX_AGENT_GATES_LENGTH;
  if (fits(gates.length)) return undefined;

  const oldestFirst = gates
    .filter((field) => !(field in changed))
    .map((field) => ({ field, at: gateStateOf(fields, field).changedAt ?? 0 }))
    .sort((a, b) => a.at - b.at);
  const surplus: string[] = [];
  for (const { field } of oldestFirst) {
    if (fits(gates.length - surplus.length)) break;
    surplus.push(field);
    length -= lengthOf(field);
  }
  return surplus;
}
