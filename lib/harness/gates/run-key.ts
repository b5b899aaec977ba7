import { hash } from 'node:crypto';
import type { Call } from '../call.js';
import type { Dialect, ToolEvent } from '../dialects/dialect.js';
import { Refusal } from '../refusal.js';

/** What ties a call's post-tool event to its pre-tool event. It keeps none of the input. */
export function runKeyOf({ callId }: ToolEvent, call: Call, { pairsBy }: Dialect): string {
  if (callId !== undefined) return callId;
  const { caller, server, tool, input, paths } = call;
  // A person may edit what a write puts in its file before it runs.
  const subject = call.kind === 'shell' ? input.command : call.kind === 'write' ? paths : input;
  const traits = [caller.agent, server, tool, pairsBy === 'input' ? subject : undefined];
  try {
    return hash('sha256', JSON.stringify(traits), 'base64url');
  } catch {
    throw new Refusal('event_too_large', "The tool's input is nested too deeply.");
  }
}
