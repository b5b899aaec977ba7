import { toolNamed } from '../tools.js';
import { preToolUseAnswer } from './claude.js';
import type { Dialect } from './dialect.js';
import { nativeReader } from './native.js';
import { isObject } from './payload.js';

export const codex: Dialect = {
  asks: false,
  // Codex runs the tool if a deny has any key but these, or no reason.
  answer: preToolUseAnswer,
  ...nativeReader({
    name: 'codex',
    events: { SessionStart: 'start', PreToolUse: 'pre', PostToolUse: 'post', SessionEnd: 'end' },
    toolOf: (name) => toolNamed(name),
    outcomeOf({ tool }, { tool_response: response }) {
      // The response is the command's own output, whatever it seems to say.
      if (tool.kind === 'shell') return 'unreported';
      if (tool.kind !== 'write')
        return isObject(response) && response.isError ? 'failed' : 'success';
      return typeof response === 'string' && /^Exit code: 0\s/.test(response)
        ? 'success'
        : 'failed';
    },
  }),
};
