import { commandHandler, grouped, type HookConfig } from '../hook-handlers.js';
import { claude } from './claude.js';
import { COMMON_FIELDS, isObject, type NativeDialect, transcriptIsIn } from './dialect.js';

export const codex: NativeDialect<'codex', HookConfig> = {
  name: 'codex',
  recognises: (payload) => transcriptIsIn('.codex', payload),
  settingsFile: '.codex/hooks.json',
  setupNote: 'Codex skips a hook silently until you have trusted it in /hooks.',
  fields: COMMON_FIELDS,
  events: { SessionStart: 'start', PreToolUse: 'pre', PostToolUse: 'post', SessionEnd: 'end' },
  tools: {
    shell: 'bash shell shell_command exec_command local_shell',
    write: 'apply_patch',
    read: 'view_image',
    agent: 'spawn_agent',
    essential: 'tool_search',
  },
  asks: false,
  pairsBy: 'input',

  outcomeOf({ tool }, { tool_response: response }) {
    // The response is the command's own output, whatever it seems to say.
    if (tool.kind === 'shell') return 'unreported';
    if (tool.kind !== 'write') return isObject(response) && response.isError ? 'failed' : 'success';
    return typeof response === 'string' && /^Exit code: 0\s/.test(response) ? 'success' : 'failed';
  },

  // Codex runs the tool if a deny has any key but these, or no reason.
  answer: (decision) => claude.answer(decision),
  settingsOf: grouped(commandHandler),
};
