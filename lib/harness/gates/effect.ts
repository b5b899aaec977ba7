import type { Run } from '../../registry/harness-sessions.js';
import type { Call, Step } from '../call.js';
import type { CompiledGate } from './gate.js';
import type { CompiledMatcher, Folders } from './matcher.js';

/** What one call means to one gate, whatever the gate's state. */
export interface Effect {
  gate: CompiledGate;
  /** `always`: the line closes the gate before it comes to the command that the gate blocks. */
  blocked: 'never' | 'while-shut' | 'always';
  closes: boolean;
  opens: Omit<Run, 'key'> | undefined;
}

const NONE: readonly number[] = [];

/** Undefined where the gate has no interest in the call. */
export function effectOn(gate: CompiledGate, call: Call, folders: Folders): Effect | undefined {
  const blocking = matchingSteps(gate.blocks, call, folders);
  const closing = matchingSteps(gate.closedBy, call, folders);
  const opening = matchingSteps(gate.openedBy, call, folders);
  if (blocking === NONE && closing === NONE && opening === NONE) return undefined;

  // The prerequisite is neither blocked nor undone by itself. The rest of its line may be.
  const prerequisites = new Set(opening);
  const lastBlocked = blocking.findLast((index) => !prerequisites.has(index));
  const closers = closing.filter((index) => !prerequisites.has(index));
  let blocked: Effect['blocked'] = lastBlocked === undefined ? 'never' : 'while-shut';
  if (lastBlocked !== undefined && closers[0] !== undefined) {
    const unordered = call.steps[lastBlocked]!.command?.form === 'unparsed';
    if (unordered || runsBefore(call, closers[0], lastBlocked)) blocked = 'always';
  }
  const opens = opening === NONE ? undefined : bestRun(gate, call, folders, closers.at(-1));
  return { gate, blocked, closes: closing !== NONE, opens };
}

/** The indexes of the steps that match, in order. */
function matchingSteps(matchers: CompiledMatcher[], call: Call, folders: Folders) {
  let matched: Set<number> | undefined;
  for (const matcher of matchers) {
    if (!matcher.matchesCall(call)) continue;
    for (let index = 0; index < call.steps.length; index++) {
      if (matcher.matchesStep(call.steps[index]!, call, folders))
        (matched ??= new Set()).add(index);
    }
  }
  return matched ? [...matched].sort((a, b) => a - b) : NONE;
}

/** Commands run in order. The files of one patch change together. */
function runsBefore({ steps }: Call, first: number, second: number): boolean {
  const areCommands = steps[first]!.command !== undefined && steps[second]!.command !== undefined;
  // The files of a patch that a line applies are listed after its commands, wherever it stands.
  const patchedByLine = steps[first]!.path !== undefined && steps[second]!.command !== undefined;
  return (areCommands && first < second) || patchedByLine;
}

const PREFERENCE: Run['needs'][] = ['no-failure', 'success', 'unproven', 'stale'];

function bestRun(gate: CompiledGate, call: Call, folders: Folders, lastCloser: number | undefined) {
  const runs = gate.openedBy.flatMap((matcher) =>
    matchingSteps([matcher], call, folders).map((index) => {
      const step = call.steps[index]!;
      const undone = lastCloser !== undefined && !(step.command && lastCloser < index);
      return { by: matcher.label ?? call.tool, needs: undone ? 'stale' : needsOf(matcher, step) };
    }),
  );
  return runs.sort((a, b) => PREFERENCE.indexOf(a.needs) - PREFERENCE.indexOf(b.needs))[0];
}

function needsOf({ anyOutcome }: CompiledMatcher, { command }: Step): Run['needs'] {
  if (anyOutcome) return 'no-failure';
  return command && !command.proven ? 'unproven' : 'success';
}
