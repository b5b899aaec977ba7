import type { Miss } from '../../registry/harness-sessions.js';
import type { Decision } from '../decision.js';
import type { Effect } from './effect.js';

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

export const STORE_DOWN: Decision = {
  action: 'deny',
  code: 'store_unavailable',
  reason: "The server's store is unavailable, so this call's gates cannot be checked. Retry soon.",
};

/** Says all that the model needs in order to get past the gate. */
export function gateDenial(effect: Effect, miss: Miss | undefined): Decision {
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
