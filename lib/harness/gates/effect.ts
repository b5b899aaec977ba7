import type { Run } from '../../registry/harness-sessions.js';
import { idOf } from '../../registry/identity.js';
import type { Call } from '../call.js';
import type { Folders } from './folders.js';
import type { CompiledGate } from './gate.js';
import type { CompiledMatcher } from './matcher.js';

/** What one call means to one gate, whatever the gate's state. */
export interface Effect {
  gate: CompiledGate;
  /** `always`: the line closes the gate before it comes to the command that the gate blocks. */
  blocked: 'never' | 'while-shut' | 'always';
  /** The blocked command, where the line only may run it. */
  suspected: string | undefined;
  closes: boolean;
  opens: Omit<Run, 'key'> | undefined;
}

/** A matcher that fits, or may fit, the call's step at `index`. */
interface Hit {
  matcher: CompiledMatcher;
  index: number;
  sure: boolean;
}

const NONE: readonly Hit[] = [];
const PREFERENCE: Run['needs'][] = ['no-failure', 'success', 'unproven', 'stale', 'unclear'];

/** Undefined where the gate has no interest in the call. A doubt blocks and closes, but never opens. */
export function effectOn(gate: CompiledGate, call: Call, folders: Folders): Effect | undefined {
  const blocking = hitsOf(gate.blocks, call, folders);
  const closing = hitsOf(gate.closedBy, call, folders);
  const opening = hitsOf(gate.openedBy, call, folders);
  if (blocking === NONE && closing === NONE && opening === NONE) return undefined;

  // The prerequisite is neither blocked nor undone by itself. The rest of its line may be.
  const prerequisites = new Set(opening.filter(({ sure }) => sure).map(({ index }) => index));
  const blockers = blocking.filter(({ index }) => !prerequisites.has(index));
  const closers = closing.filter(({ index }) => !prerequisites.has(index));
  const runs = opening.map((hit) => ({
    by: hit.matcher.label ?? idOf(call.tool)!,
    needs: needsOf(call, hit, closers.at(-1)),
  }));
  return {
    gate,
    blocked: blockedBy(call, closers[0], blockers.at(-1)),
    suspected: blockers.some(({ sure }) => sure) ? undefined : blockers[0]?.matcher.label,
    closes: closing !== NONE,
    opens: runs.sort((a, b) => PREFERENCE.indexOf(a.needs) - PREFERENCE.indexOf(b.needs))[0],
  };
}

/** In the order of the steps. */
function hitsOf(matchers: CompiledMatcher[], call: Call, folders: Folders): readonly Hit[] {
  let hits: Hit[] | undefined;
  for (const matcher of matchers) {
    if (!matcher.matchesCall(call)) continue;
    for (let index = 0; index < call.steps.length; index++) {
      const match = matcher.matchStep(call.steps[index]!, call, folders);
      if (match !== 'no') (hits ??= []).push({ matcher, index, sure: match === 'yes' });
    }
  }
  return hits?.sort((a, b) => a.index - b.index) ?? NONE;
}

function blockedBy({ steps }: Call, firstCloser?: Hit, lastBlocker?: Hit): Effect['blocked'] {
  if (!lastBlocker) return 'never';
  const { command } = steps[lastBlocker.index]!;
  // The files of one patch change together.
  if (!firstCloser || !command) return 'while-shut';
  // Neither an unparsed line nor the files of a patch that a line applies have a place in its order.
  const unordered = command.form === 'unparsed' || steps[firstCloser.index]!.path !== undefined;
  return unordered || firstCloser.index < lastBlocker.index ? 'always' : 'while-shut';
}

function needsOf({ steps }: Call, { matcher, index, sure }: Hit, lastCloser?: Hit): Run['needs'] {
  const { command } = steps[index]!;
  if (!sure) return 'unclear';
  if (lastCloser && !(command && lastCloser.index < index)) return 'stale';
  if (matcher.anyOutcome) return 'no-failure';
  return command && !command.proven ? 'unproven' : 'success';
}
