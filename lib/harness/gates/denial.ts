import type { Miss } from '../../registry/harness-sessions.js';
import type { Decision } from '../dialects/dialect.js';
import type { Effect } from './effect.js';

const MISSES: Record<Miss, string> = {
  failed: 'The last attempt to open it failed.',
  unproven:
    'The last attempt to open it proved nothing: run it in the foreground, to its end, ' +
    'with no pipe, ";" or "||" after it.',
  unreported:
    'This harness does not report whether a shell command succeeded, so running it again will ' +
    "not help. Tell the user that the gate's matcher needs outcome: 'any'.",
  stale: 'The last attempt to open it began before a later change, so it does not count.',
  unseen: 'The start of the last attempt to open it was not seen, so it does not count.',
};

export function gateDenial({ gate, blocked }: Effect, miss: Miss | undefined): Decision {
  const { name, hint } = gate;
  const reason =
    blocked === 'always'
      ? `This line may close the "${name}" gate before a command that needs it open. Run its commands one at a time.`
      : `The "${name}" gate blocks this call.${miss ? ` ${MISSES[miss]}` : ''}`;
  return { action: 'deny', code: 'gate_shut', reason, gate: name, hint };
}
