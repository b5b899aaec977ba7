import { type Decision, wordsOf } from '../decision.js';
import { toolNamed } from '../tools.js';
import type { Dialect } from './dialect.js';
import { nativeReader } from './native.js';
import { isObject } from './payload.js';

/** Marks of a PostToolUse whose command exited with 1, was cut short, or is still running. */
const UNPROVEN = ['returnCodeInterpretation', 'exitMeaning', 'backgroundTaskId', 'interrupted'];

export const claude: Dialect = {
  asks: true,
  answer: preToolUseAnswer,
  ...nativeReader({
    name: 'claude',
    events: {
      SessionStart: 'start',
      PreToolUse: 'pre',
      PostToolUse: 'post',
      PostToolUseFailure: 'post',
      SessionEnd: 'end',
    },
    toolOf(name, { mcp_server: server, tool_input: input }) {
      // Monitor watches a command, or else a WebSocket.
      if (name === 'Monitor' && isObject(input) && !input.command) {
        return { name, server: undefined, kind: 'other' };
      }
      const known = isObject(server) && typeof server.name === 'string' ? server.name : undefined;
      return toolNamed(name, known);
    },
    outcomeOf({ tool, input }, { hook_event_name: event, tool_response: response }) {
      if (String(event).trim().toLowerCase() !== 'posttooluse') return 'failed';
      const result = isObject(response) ? response : {};
      if (tool.kind === 'mcp') return result.isError ? 'failed' : 'success';
      const inBackground =
        input.run_in_background || result.status === 'async_launched' || tool.name === 'Monitor';
      return inBackground || UNPROVEN.some((mark) => result[mark]) ? 'unproven' : 'success';
    },
  }),
};

/** Never an `allow`, which would skip the user's own permission prompt. */
export function preToolUseAnswer(decision: Decision): object {
  const hookEventName = 'PreToolUse';
  if (decision.action === 'allow') {
    const additionalContext = decision.nudge;
    return additionalContext ? { hookSpecificOutput: { hookEventName, additionalContext } } : {};
  }
  return {
    hookSpecificOutput: {
      hookEventName,
      permissionDecision: decision.action,
      permissionDecisionReason: wordsOf(decision),
    },
  };
}
