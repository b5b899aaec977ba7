import { OPENED_BY_MARK, type OwnerMark } from '../../registry/gate-marks.js';
import { gateField, type GateState, type Miss, type Run } from '../../registry/harness-sessions.js';
import type { Outcome } from '../dialects/dialect.js';
import type { CompiledGate } from './gate.js';

/** A run whose post-tool event never comes is pushed out by later ones. */
const MAX_RUNS = 16;

export function fieldOf({ name, scope }: CompiledGate, agent: string | undefined): string {
  return gateField(name, scope === 'agent' ? (agent ?? '') : undefined);
}

/** When and by what the gate was opened, if it is open now. */
export function openingOf(
  { ttlMs = Infinity }: CompiledGate,
  { opened, spentMark }: GateState,
  mark: OwnerMark | undefined,
  windowMs: number,
  now: number,
): GateState['opened'] {
  if (opened && now - opened.at < ttlMs) return opened;
  const marked = mark && mark.id !== spentMark && now - mark.at < Math.min(windowMs, ttlMs);
  return marked ? { at: mark.at, by: OPENED_BY_MARK } : undefined;
}

/** Stale runs stay listed, so that the end of one is not taken for that of a later twin. */
export function close({ runs }: GateState, mark: OwnerMark | undefined): GateState {
  return { runs: runs?.map(spoil), spentMark: mark?.id };
}

export function begin(state: GateState, run: Run): GateState {
  return { ...state, runs: [...(state.runs ?? []), run].slice(-MAX_RUNS) };
}

/** Forgets the runs that a later, different call could be mistaken for. */
export function abandon(state: GateState, key: string): GateState {
  return { ...state, runs: state.runs?.filter((run) => run.key !== key) };
}

/** Ends `run`, which is the oldest listed with its key, or one whose start was never seen. */
export function finish(state: GateState, run: Run, outcome: Outcome, now: number): GateState {
  const miss = missOf(run, outcome);
  const isTwin = (other: Run) => other.key === run.key;
  const others = state.runs?.filter((other) => other !== run);
  if (!miss) {
    // A call that the user refused never ends. Left here, it would take the end of each later twin.
    const runs = others?.filter((other) => !isTwin(other));
    return { ...state, runs, miss, opened: { at: now, by: run.by } };
  }
  // Calls with no id may end out of order, so a failure could be that of any twin.
  const runs = others?.map((other) => (miss === 'failed' && isTwin(other) ? spoil(other) : other));
  return { ...state, runs, miss };
}

function missOf({ needs }: Run, outcome: Outcome): Miss | undefined {
  if (needs === 'unclear') return needs;
  if (outcome === 'failed') return outcome;
  if (needs === 'stale') return needs;
  if (needs === 'no-failure') return undefined;
  if (outcome !== 'success') return outcome;
  return needs === 'success' ? undefined : needs;
}

function spoil(run: Run): Run {
  return { ...run, needs: 'stale' };
}
