import { randomUUID } from 'node:crypto';
import type { Awaitable } from '../awaitable.js';
import { type Fields, StoreUnavailableError } from '../store/contract.js';
import type { Caller } from './caller.js';
import type { Core } from './core.js';
import { changeGates, gateField, gateStateOf, SESSION_IDLE_MS } from './harness-sessions.js';

const OWNER_MARKS_KEY = 'marks';

export const GATE_NAME = /^\P{Cc}{1,64}$/u;
export const OPENED_BY_MARK = 'mark';

/** A mark that named no session. Its id orders it against closes, where clocks could not. */
export interface OwnerMark {
  id: string;
  at: number;
}

export async function markGate(core: Core, caller: Caller, gateName: string): Promise<void> {
  if (typeof gateName !== 'string' || !GATE_NAME.test(gateName)) {
    throw new TypeError("registry.mark needs a gate's name, as in mark(caller, 'plan').");
  }
  const { owner, session, agent = '' } = caller;
  if (session === undefined) return markOwner(core, owner, gateName);

  const opened = { at: core.now(), by: OPENED_BY_MARK };
  // Only the guard knows the gate's scope, and it may live in another process.
  const scopes = [gateField(gateName), gateField(gateName, agent)];
  await changeGates(core, { ...caller, session }, {}, (fields) => {
    return new Map(
      scopes.map((field) => [field, { ...gateStateOf(fields, field), opened, miss: undefined }]),
    );
  });
}

async function markOwner(core: Core, owner: string, gateName: string): Promise<void> {
  const mark: OwnerMark = { id: randomUUID(), at: core.now() };
  const change = { set: { [gateField(gateName)]: JSON.stringify(mark) }, ttlMs: SESSION_IDLE_MS };
  const { outcome } = await core.harnessRecords.write(owner, OWNER_MARKS_KEY, change, mark.at);
  if (outcome === 'full') throw new StoreUnavailableError('The store is full.');
}

export function readOwnerMarks(core: Core, owner: string): Awaitable<Fields | undefined> {
  return core.harnessRecords.read(owner, OWNER_MARKS_KEY, core.now());
}

export function ownerMarkOf(marks: Fields | undefined, gateName: string): OwnerMark | undefined {
  const json = marks?.[gateField(gateName)];
  return json === undefined ? undefined : (JSON.parse(json as string) as OwnerMark);
}
