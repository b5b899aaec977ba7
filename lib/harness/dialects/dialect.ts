import type { Decision } from '../decision.js';
import type { Tool } from '../tools.js';

/** `unproven`: reported as a success, which it may not be. `unreported`: the harness never says. */
export type Outcome = 'success' | 'failed' | 'unproven' | 'unreported';

interface Sender {
  /** Absent where the session's earlier events have to say. */
  harness: string | undefined;
  session: string | undefined;
  agent: string | undefined;
  cwd: string | undefined;
}

export interface ToolEvent extends Sender {
  tool: Tool;
  input: Readonly<Record<string, unknown>>;
  callId: string | undefined;
}

export type HookEvent =
  | (Sender & { phase: 'start' | 'end' | 'other' })
  | (ToolEvent & { phase: 'pre' })
  | (ToolEvent & { phase: 'post'; outcome: Outcome });

export type Phase = HookEvent['phase'];

/** How one harness words its events, and the answers that it obeys. */
export interface Dialect {
  /** Whether it puts an `ask` to a person. The others would run the tool, or hang. */
  asks: boolean;
  /** What its post-tool event shares with the pre-tool event, where it has no call id. */
  pairsBy: 'input' | 'tool';
  /** Whether an event that holds up no tool may get an error status, and not a quiet `{}`. */
  readsErrors?: boolean;
  /** Undefined where the payload does not say. Never throws. */
  phaseOf(payload: unknown, eventHeader: string | undefined): Phase | undefined;
  /** Throws a `Refusal` that names what is wrong with the payload. */
  read(payload: unknown, phase: Phase): HookEvent;
  answer(decision: Decision): object;
  /** Present where words for the model only reach it after the tool has run. */
  nudgeAfterTool?(nudge: string): object;
}
