import {
  commandHandler,
  grouped,
  type Hook,
  type HookConfig,
  type HookHandler,
} from '../hook-handlers.js';
import {
  COMMON_FIELDS,
  eventOf,
  isObject,
  type NativeDialect,
  transcriptIsIn,
  wordsOf,
} from './dialect.js';

/** Signs of a PostToolUse whose command exited with 1, was cut short, or is still running. */
const UNPROVEN = ['returnCodeInterpretation', 'exitMeaning', 'backgroundTaskId', 'interrupted'];

/** Qwen Code and Droid speak this dialect too. */
const FOLDERS = ['.claude', '.qwen', '.factory'];

export const claude: NativeDialect<'claude', HookConfig> = {
  name: 'claude',
  recognises: (payload) => FOLDERS.some((folder) => transcriptIsIn(folder, payload)),
  settingsFile: '.claude/settings.json',
  fields: COMMON_FIELDS,
  events: {
    SessionStart: 'start',
    PreToolUse: 'pre',
    PostToolUse: 'post',
    PostToolUseFailure: 'post',
    SessionEnd: 'end',
  },
  tools: {
    shell: 'bash powershell monitor execute',
    write: 'write edit multiedit notebookedit notebook_edit',
    read: 'read glob grep',
    agent: 'agent task',
    other: 'slashcommand skill',
    essential: 'toolsearch',
  },
  asks: true,
  pairsBy: 'input',
  bashOnWindows: true,
  ignoresErrexit: true,

  toolOf(name, { mcp_server: mcp, tool_input: input }) {
    // Monitor watches a command, or else a WebSocket.
    if (name === 'Monitor' && isObject(input) && !input.command) {
      return { name, server: undefined, kind: 'other' };
    }
    // `mcp__a__b__c` does not say where the server's name ends.
    const server = isObject(mcp) ? mcp.name : undefined;
    if (typeof server !== 'string' || !name.startsWith(`mcp__${server}__`)) return undefined;
    return { name: name.slice(`mcp__${server}__`.length), server, kind: 'mcp' };
  },

  outcomeOf({ tool, input }, payload) {
    if (eventOf(payload) !== 'posttooluse') return 'failed';
    const { tool_response: response } = payload;
    if (tool.name === 'Execute') return endsWell(response) ? 'success' : 'unproven';
    const result = isObject(response) ? response : {};
    if (tool.kind === 'mcp') return result.isError ? 'failed' : 'success';
    const inBackground =
      input.run_in_background ||
      input.is_background ||
      result.status === 'async_launched' ||
      tool.name === 'Monitor';
    return inBackground || UNPROVEN.some((sign) => result[sign]) ? 'unproven' : 'success';
  },

  // Never an `allow`, which would skip the user's own permission prompt.
  answer: (decision) => {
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
  },

  // Claude Code runs no HTTP hook at the start of a session.
  settingsOf: grouped((hook) => (hook.phase === 'start' ? commandHandler : httpHandler)(hook)),
};

/** Droid's shell tool answers with text. */
function endsWell(response: unknown): boolean {
  return (
    typeof response === 'string' && response.trimEnd().endsWith('[Process exited with code 0]')
  );
}

function httpHandler({ url, tokenEnv, headers, timeoutMs, failsClosed }: Hook): HookHandler {
  return {
    type: 'http',
    url,
    timeout: Math.ceil(timeoutMs / 1000),
    headers: { ...headers, ...(tokenEnv && { Authorization: `Bearer $${tokenEnv}` }) },
    ...(tokenEnv && { allowedEnvVars: [tokenEnv] }),
    ...(failsClosed && { onFailure: 'block' }),
  };
}
