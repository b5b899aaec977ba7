import { idOf } from '../../registry/identity.js';
import type { Call } from '../call.js';
import type { Objection } from '../dialects/dialect.js';
import type { CompiledGate, Miss, Run } from './gate.js';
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

const MISSES: Record<Miss, string> = {
  failed: 'The last attempt to open it failed.',
  unproven:
    'The last attempt to open it proved nothing: run it in the foreground, to its end, ' +
    'with no pipe, ";" or "||" after it.',
  unreported:
    'This harness does not report whether a shell command succeeded, so running it again will ' +
    "not help. Tell the user that the gate's matcher needs outcome: 'any'.",
  unclear: 'The last attempt to open it was not recognised: run that command alone, and plainly.',
  stale: 'The last attempt to open it began before a later change, so it does not count.',
  unseen: 'The start of the last attempt to open it was not seen, so it does not count.',
};

/**
 * Undefined where the gate has no interest in the call. A step that can be read two ways counts
 * for `blocks` and `closedBy`, and never opens the gate.
 */
export function effectOn(gate: CompiledGate, call: Call): Effect | undefined {
  const blocking = hitsOf(gate.blocks, call);
  const closing = hitsOf(gate.closedBy, call);
  const opening = hitsOf(gate.openedBy, call);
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
function hitsOf(matchers: CompiledMatcher[], call: Call): readonly Hit[] {
  let hits: Hit[] | undefined;
  for (const matcher of matchers) {
    if (!matcher.matchesCall(call)) continue;
    for (let index = 0; index < call.steps.length; index++) {
      const match = matcher.matchStep(call.steps[index]!, call);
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

/** Says all that the model needs in order to get past the gate. */
export function gateDenial(effect: Effect, miss: Miss | undefined): Objection {
  const { gate, blocked, suspected, opens } = effect;
  const { name, hint } = gate;
  const sentences =
    blocked === 'always'
      ? [
          `This line may close the "${name}" gate before a command that needs it open.`,
          'Run its commands one at a time.',
        ]
      : [`The "${name}" gate blocks this call.`];
  if (blocked === 'while-shut' && opens) {
    sentences.push('The step that opens the gate has to be a call of its own.');
  } else if (blocked === 'while-shut' && miss) sentences.push(MISSES[miss]);
  if (suspected !== undefined) {
    sentences.push(
      `It could be read as "${suspected}": if that is not meant, write plain commands,`,
      'with no variables, and put long text in a file.',
    );
  }
  return { action: 'deny', code: 'gate_shut', reason: sentences.join(' '), gate: name, hint };
}
