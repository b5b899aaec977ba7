export const TOOL_KINDS = ['shell', 'read', 'write', 'mcp', 'agent', 'other'] as const;

export type ToolKind = (typeof TOOL_KINDS)[number];

export interface Tool {
  /** An MCP tool's bare name. */
  name: string;
  server: string | undefined;
  kind: ToolKind;
}

/** The names that Claude Code, Codex and Gemini CLI use, in lower case. */
const NAMES = {
  shell: 'bash powershell monitor shell shell_command exec_command local_shell run_shell_command',
  write: 'write edit multiedit notebookedit apply_patch write_file replace',
  read: 'read glob grep view_image read_file read_many_files list_directory grep_search',
  agent: 'agent task spawn_agent invoke_agent',
};

const KINDS = new Map(
  Object.entries(NAMES).flatMap(([kind, names]) =>
    names.split(' ').map((name) => [name, kind as ToolKind]),
  ),
);

/** Without these an agent can neither find the prerequisite nor give up. */
const ESSENTIAL = /^(?:tool_?search|complete_task)$/i;

/** `server` is the harness's own word on which MCP server has the tool, where it gives one. */
export function toolNamed(name: string, server?: string): Tool {
  const prefix = `mcp__${server}__`;
  if (server !== undefined && name.startsWith(prefix)) {
    return { name: name.slice(prefix.length), server, kind: 'mcp' };
  }
  const mcp = /^mcp__(.+?)__(.+)$/s.exec(name) ?? /^mcp_([^_]+)_(.+)$/s.exec(name);
  if (mcp) return { name: mcp[2]!, server: mcp[1], kind: 'mcp' };
  return { name, server: undefined, kind: KINDS.get(name.toLowerCase()) ?? 'other' };
}

export function isEssential({ kind, name }: Tool): boolean {
  return kind === 'other' && ESSENTIAL.test(name);
}
