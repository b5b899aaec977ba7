import { idOf } from '../../registry/identity.js';
import type { Call, Step } from '../call.js';
import type { ShellCommand } from '../shell/shell-command.js';
import { runsIn } from '../shell/runs-in.js';
import type { CompiledGate, Run } from './gate.js';
import { type CompiledMatcher, type Hit, NO_HITS } from './matcher.js';

/** What one call means to one gate, whatever the gate's state. */
export interface Effect {
  gate: CompiledGate;
  /** What the gate blocks while it is shut. */
  blocker: Hit | undefined;
  /** What shuts the gate, if the call runs. */
  closer: Hit | undefined;
  /** The line closes the gate before it comes to the command that the gate blocks. */
  closesFirst: boolean;
  opens: Omit<Run, 'key'> | undefined;
}

/** Of a call's prerequisites, the last are the ones that its success can prove. */
const MAX_RUNS_JUDGED = 16;
/** From the run that is most likely to count. */
const PREFERENCE: Run['needs'][] = [
  'no-failure',
  'success',
  'unproven',
  'stale',
  'partial',
  'elsewhere',
  'unclear',
];

/**
 * Undefined where the gate has no interest in the call. A step that can be read two ways counts
 * for `blocks` and `closedBy`, and never opens the gate.
 */
export function effectOn(gate: CompiledGate, call: Call): Effect | undefined {
  const opening = hitsOf(gate.openedBy, call);
  let blockers = hitsOf(gate.blocks, call);
  let closers = hitsOf(gate.closedBy, call);
  if (closers.length > 0 && call.used.acts === 'write') {
    closers = closers.filter(
      ({ step }) => !step.path || !call.setting.project.isScratch(step.path),
    );
  }
  if (blockers.length + closers.length + opening.length === 0) return undefined;

  let [closer] = closers;
  if (opening.length > 0 && blockers.length + closers.length > 0) {
    // The prerequisite is neither blocked nor undone by itself. The rest of its line may be.
    const isPrerequisite = prerequisiteTest(opening);
    const savesItsOutput = outputTest(opening);
    closers = closers.filter(({ step }) => !savesItsOutput(step));
    [closer] = closers;
    closers = closers.filter(({ step }) => !isPrerequisite(step));
    blockers = blockers.filter(({ step }) => !isPrerequisite(step));
  }
  const runs = opening.length > MAX_RUNS_JUDGED ? opening.slice(-MAX_RUNS_JUDGED) : opening;
  const opens = runs.length > 0 ? bestRunOf(call, runs, closers.at(-1)) : undefined;
  const blocker = blockers.find(({ fit }) => fit === 'yes') ?? blockers[0];
  return { gate, blocker, closer, closesFirst: comesFirst(closers[0], blockers.at(-1)), opens };
}

/** In the order of the steps. */
function hitsOf(matchers: CompiledMatcher[], call: Call): readonly Hit[] {
  let hits = NO_HITS;
  for (const matcher of matchers) {
    const more = matcher.hitsOf(call);
    if (hits.length === 0) hits = more;
    else if (more.length > 0) hits = hits.concat(more).sort((a, b) => a.index - b.index);
  }
  return hits;
}

/** A prerequisite takes in the changes that are its own work, as those of `git pull` are. */
function prerequisiteTest(opening: readonly Hit[]): (step: Step) => boolean {
  const steps = opening.filter(({ fit }) => fit === 'yes').map(({ step }) => step);
  const own = new Set<unknown>(steps.map((step) => (step.change ? step : (step.command ?? step))));
  return (step) => own.has(step) || (!step.change?.output && own.has(step.command));
}

/** As in `npm test > log` and `npm test | tee log`. */
function outputTest(opening: readonly Hit[]): (step: Step) => boolean {
  const runs = opening.filter(({ step, fit }) => !step.change && fit !== 'maybe');
  const printing = new Map(runs.map(({ step }) => [step.command, true]));
  function passesItOn(last: ShellCommand | undefined): boolean {
    let command = last;
    while (command && !printing.has(command)) command = command.source;
    const passes = command !== undefined && printing.get(command)!;
    printing.set(last, passes);
    return passes;
  }
  return ({ command, change }) => change?.output === true && passesItOn(command);
}

function comesFirst(closer: Hit | undefined, blocker: Hit | undefined): boolean {
  const [first, second] = [closer?.step.command, blocker?.step.command];
  // The files of one patch, or of one command, change together.
  if (!closer || !blocker || !first || !second) return false;
  // What cannot be parsed has no place in the line's order.
  if (first.form === 'unparsed' || second.form === 'unparsed') return true;
  return first !== second && closer.index < blocker.index;
}

function bestRunOf(call: Call, opening: readonly Hit[], lastCloser?: Hit): Effect['opens'] {
  const rankOf = (hit: Hit) => PREFERENCE.indexOf(needsOf(call, hit, lastCloser));
  const ranks = opening.map(rankOf);
  const best = ranks.reduce((least, rank) => Math.min(least, rank));
  const { label } = opening[ranks.indexOf(best)]!.matcher;
  return { by: label ?? idOf(call.tool)!, needs: PREFERENCE[best]! };
}

function needsOf(call: Call, { matcher, step, index, fit }: Hit, lastCloser?: Hit): Run['needs'] {
  const { command, change } = step;
  // Such a tool may succeed whatever became of its command.
  if (fit === 'maybe' || (command && call.used.guessed && !matcher.anyOutcome)) return 'unclear';
  if (command && !change && !runsIn(call.setting.project, command)) return 'elsewhere';
  if (fit === 'partial') return 'partial';
  if (lastCloser && !(command && lastCloser.index < index)) return 'stale';
  if (matcher.anyOutcome) return 'no-failure';
  return command && !command.proven ? 'unproven' : 'success';
}
