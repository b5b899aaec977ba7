import { z } from 'zod';
import { wordsOf } from '../decision.js';
import { toolNamed } from '../tools.js';
import type { Dialect, Outcome } from './dialect.js';
import { nativeReader } from './native.js';
import { isObject, nameField, parsePayload } from './payload.js';

/**
 * A command that was cancelled or sent to the background has a sentence here instead. The tag
 * has a `source` where the line runs curl, wget, gh or ssh.
 */
const FINISHED = /^(?:<untrusted_context[^>\n]*>\s*)?Output: /;
const HARMLESS_TRAILER = /^(?:$|<\/untrusted_context>|Process Group PGID: |Background PIDs: )/;
const FAILURE_TRAILER = /^(?:Exit Code: (?!0$)|Signal: )/;
const MAX_TRAILER_LINES = 8;

const mcpPayload = z.object({
  mcp_context: z.object({ server_name: nameField, tool_name: nameField }).nullish(),
});

export const gemini: Dialect = {
  asks: false,
  answer: (decision) =>
    decision.action === 'allow' ? {} : { decision: 'deny', reason: wordsOf(decision) },
  nudgeAfterTool: (additionalContext) => ({
    hookSpecificOutput: { hookEventName: 'AfterTool', additionalContext },
  }),
  ...nativeReader({
    name: 'gemini',
    events: { SessionStart: 'start', BeforeTool: 'pre', AfterTool: 'post', SessionEnd: 'end' },
    toolOf(name, payload) {
      // `mcp_a_b_c` does not say where the server's name ends.
      const mcp = parsePayload(mcpPayload, payload).mcp_context;
      return mcp ? { name: mcp.tool_name, server: mcp.server_name, kind: 'mcp' } : toolNamed(name);
    },
    outcomeOf({ tool, input }, { tool_response: response }) {
      if (!isObject(response)) return 'unproven';
      if (response.error) return 'failed';
      if (tool.kind !== 'shell') return 'success';
      return input.is_background ? 'unproven' : shellOutcome(response.llmContent);
    },
  }),
};

/** Gemini puts its own lines after the command's output, so only the last ones are read. */
function shellOutcome(text: unknown): Outcome {
  if (typeof text !== 'string' || !FINISHED.test(text)) return 'unproven';
  let end = text.length;
  for (let lines = 0; lines < MAX_TRAILER_LINES && end > 0; lines++) {
    const start = text.lastIndexOf('\n', end - 1);
    const line = text.slice(start + 1, end).trim();
    if (!HARMLESS_TRAILER.test(line)) return FAILURE_TRAILER.test(line) ? 'failed' : 'success';
    end = start;
  }
  return 'success';
}
