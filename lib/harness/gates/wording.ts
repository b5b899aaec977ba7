// What a gate says to the model. Each text holds all that it needs in order to get past the gate.
import { idOf } from '../../registry/identity.js';
import type { Call } from '../call.js';
import type { Objection } from '../dialects/dialect.js';
import type { Effect } from './effect.js';
import type { GateState, Miss } from './gate.js';
import type { Hit } from './matcher.js';

/** After so many failures in a row, the hint would only send the model round again. */
const MAX_FAILURES = 3;

const MISSES: Record<Miss, string> = {
  failed: 'The last attempt to open it failed.',
  denied: 'The last attempt to open it was not allowed to run.',
  unproven:
    'The last attempt to open it proved nothing: run it in the foreground, to its end, ' +
    'with no pipe, ";" or "||" after it.',
  unreported:
    'This harness does not report whether a shell command succeeded, so running it again will ' +
    "not help. If no other tool can do it, tell the user that the gate's matcher needs " +
    "outcome: 'any'.",
  unclear: 'The last attempt to open it was not recognised: run that command alone, and plainly.',
  stale: 'The last attempt to open it began before a later change, so it does not count.',
  partial: 'The last attempt to open it ran only a part: run that command with no more operands.',
  elsewhere:
    'The last attempt to open it was not seen to run in the folder where the session began, ' +
    'so it does not count.',
  unseen: 'The start of the last attempt to open it was not seen, so it does not count.',
};

/** Names a step by its matcher, program or file. A command's other words could hold a secret. */
export function describe({ matcher, step }: Hit, { tool, used, setting }: Call): string {
  const { command, change, path } = step;
  const name = path === undefined ? undefined : setting.project.nameOf(path);
  if (name !== undefined) {
    return change || used.acts === 'write' ? `a write to ${name}` : `${idOf(tool)} on ${name}`;
  }
  if (matcher.label !== undefined) return `"${matcher.label}"`;
  if (!command?.program) return change ? 'a write by this line' : `the ${idOf(tool)} tool`;
  const program = `"${idOf(command.program)}"`;
  return change ? `a write by ${program}` : program;
}

export function gateDenial(effect: Effect, blocker: Hit, state: GateState, call: Call): Objection {
  const { gate, closer, closesFirst, opens } = effect;
  const { name } = gate;
  const matched = describe(blocker, call);
  const sentences = [`The "${name}" gate blocks this call.`];
  const { label } = blocker.matcher;
  if (blocker.fit === 'yes' || label === undefined) sentences.push(`It matched ${matched}.`);
  else {
    sentences.push(
      `It could be read as "${label}": if that is not meant, write plain commands,`,
      'with no variables, and put long text in a file.',
    );
  }

  let { hint } = gate;
  const isAwaiting = Boolean(state.opened?.awaits?.length);
  let shutBy = state.opened ? 'its time limit' : state.shutBy;
  if (isAwaiting) shutBy = 'a run that has reported no result';
  if (closesFirst && closer) {
    shutBy = describe(closer, call);
    sentences.push(`This line may close the gate first, by ${shutBy}.`);
    sentences.push('Run its commands one at a time.');
  } else {
    const { miss, failures = 0 } = state;
    if (shutBy) sentences.push(`The gate was shut by ${shutBy}.`);
    if (miss === 'failed' && failures >= MAX_FAILURES) {
      sentences.push(`The last ${failures} attempts to open it failed.`);
      sentences.push('Stop, and tell the user what fails.');
      hint = undefined;
    } else if (opens) sentences.push('The step that opens the gate has to be a call of its own.');
    else if (miss) sentences.push(MISSES[miss]);
    else if (isAwaiting) sentences.push('Wait for that run to end, or run it again.');
  }
  const reason = sentences.join(' ');
  return { action: 'deny', code: 'gate_shut', reason, gate: name, hint, matched, shutBy };
}

/** For a prerequisite that is about to run in a way that cannot count. */
export function adviceOn({ gate, opens }: Effect, { setting, steps }: Call): string | undefined {
  if (!opens || !steps[0]!.command) return undefined;
  const start = `This run will not open the "${gate.name}" gate`;
  switch (opens.needs) {
    case 'elsewhere':
      return `${start}, since it is not seen to run in the folder where the session began.`;
    case 'stale':
      return `${start}, since a later command of the line closes it. Run that command first.`;
    case 'unproven': {
      const pipes =
        setting.grammar === 'bash'
          ? 'To pipe its output, begin the line with "set -o pipefail;".'
          : 'Do not pipe its output.';
      return `${start}, since the line can succeed though it fails. ${pipes} Put no ";", "||", "&" or new line after it.`;
    }
    default:
      return undefined;
  }
}
