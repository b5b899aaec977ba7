import { z } from 'zod';
import { positiveInteger } from '../../options.js';
import { GATE_NAME } from '../../registry/gate-marks.js';
import { type Matcher, matchersOption } from './matcher.js';

/**
 * Blocks some calls until another has succeeded.
 *
 * @example
 * const tested: Gate = {
 *   name: 'tests',
 *   blocks: [{ command: 'git push' }],
 *   openedBy: [{ command: 'npm test' }],
 *   closedBy: [{ kind: 'write' }],
 *   hint: 'Run npm test first.',
 * };
 */
export interface Gate {
  /** Names the gate in denials, in events and to `registry.mark`. */
  name: string;
  /** The calls that are denied while the gate is shut. */
  blocks: Matcher[];
  /** The calls whose success opens it. Default: none, so that only `registry.mark` does. */
  openedBy?: Matcher[];
  /** The calls that shut it again, as soon as they are allowed. Default: none. */
  closedBy?: Matcher[];
  /** Tells the model what to do about a denial. */
  hint?: string;
  /** Shuts it this long after it opened. Default: never. */
  ttlMs?: number;
  /** With `'agent'`, each subagent has to open the gate for itself. Default: `'session'`. */
  scope?: 'session' | 'agent';
}

const gateSchema = z.strictObject({
  name: z.string().regex(GATE_NAME, 'expected 1 to 64 printable characters'),
  blocks: matchersOption('restricts').min(1),
  openedBy: matchersOption('opens').default([]),
  closedBy: matchersOption('restricts').default([]),
  hint: z.string().min(1).optional(),
  ttlMs: positiveInteger.optional(),
  scope: z.enum(['session', 'agent']).default('session'),
});

export type CompiledGate = z.output<typeof gateSchema>;

export const gatesOption = z
  .array(gateSchema)
  .refine(
    (gates) => new Set(gates.map(({ name }) => name)).size === gates.length,
    'each gate needs a name of its own',
  )
  .default([]);
