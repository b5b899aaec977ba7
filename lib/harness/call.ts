import type { Caller } from '../registry/caller.js';
import type { ToolEvent } from './dialects/dialect.js';
import { isWindowsPath, pathsInInput, pathsInPatch, resolvePath, resolvePaths } from './paths.js';
import { Refusal } from './refusal.js';
import type { SessionFields } from './session-record.js';
import { commandsOf, type ShellCommand } from './shell/commands.js';
import type { Tool, ToolKind } from './tools.js';

/** Twice what Linux lets a harness pass to `bash -c`. */
const MAX_LINE_LENGTH = 256 * 1024;
const UNNAMED_HARNESS = 'other';

/** One tool call, in the same terms for every harness. */
export interface ToolCall {
  /** `claude`, `codex`, `gemini`, or what another harness calls itself. */
  readonly harness: string;
  readonly caller: Caller;
  /** The harness's name for the tool. For an MCP tool, its bare name. */
  readonly tool: string;
  /** An MCP tool's server, as the harness names it. */
  readonly server: string | undefined;
  readonly kind: ToolKind;
  /** The tool's arguments, as the harness sent them. */
  readonly input: Readonly<Record<string, unknown>>;
  /** The words of each command in a shell line: `[['cd', 'x'], ['git', 'push']]`. */
  readonly commands: readonly (readonly string[])[];
  /** The files that the call names, resolved against `cwd`, with forward slashes. */
  readonly paths: readonly string[];
  readonly cwd: string | undefined;
  /** Aborts when the rules run out of time, or the harness stops waiting for them. */
  readonly signal: AbortSignal;
}

/** One thing that a call does: a command, a file, or with neither, all that it does. */
export interface Step {
  command?: ShellCommand;
  path?: string;
}

export class Call implements ToolCall {
  readonly harness: string;
  readonly cwd: string | undefined;
  readonly tool: string;
  readonly server: string | undefined;
  readonly kind: ToolKind;
  readonly input: ToolCall['input'];
  readonly commands: string[][];
  readonly paths: string[];
  readonly steps: Step[];
  #controller: AbortController | undefined;

  /** The `session` fills in what the event leaves out. It is absent while the store is down. */
  constructor(
    event: ToolEvent,
    readonly caller: Caller,
    session: SessionFields | undefined,
  ) {
    const {
      tool,
      input,
      harness = session?.harness ?? UNNAMED_HARNESS,
      cwd = session?.cwd,
    } = event;
    const line = tool.kind === 'shell' ? lineOf(input) : undefined;
    const commands = line === undefined ? [] : commandsOf(line, grammarOf(tool.name, harness, cwd));

    this.harness = harness;
    this.cwd = cwd;
    this.tool = tool.name;
    this.server = tool.server;
    this.kind = tool.kind;
    this.input = input;
    this.commands = commands.map(({ words }) => words).filter((words) => words.length > 0);
    this.paths =
      line === undefined ? pathsOfTool(tool, input, cwd) : patchedBy(line, commands, cwd);
    this.steps = commands.map((command): Step => ({ command }));
    for (const path of this.paths) this.steps.push({ path });
    if (this.steps.length === 0) this.steps.push({});
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  abort(): void {
    (this.#controller ??= new AbortController()).abort();
  }

  /** The call as it would be if this step were all that it did. */
  narrowedTo({ command, path }: Step): ToolCall {
    if (this.steps.length === 1) return this;
    const { harness, caller, tool, server, kind, cwd, signal } = this;
    const input = command ? { command: command.words.join(' ') } : this.input;
    const commands = command ? [command.words] : [];
    const paths = path === undefined ? [] : [path];
    return { harness, caller, tool, server, kind, input, commands, paths, cwd, signal };
  }
}

function lineOf(input: ToolCall['input']): string | undefined {
  const command = input.command ?? input.cmd ?? undefined;
  const line = Array.isArray(command) ? lineOfWords(command) : command;
  if (line === undefined) return undefined;
  if (typeof line !== 'string') throw new Refusal('malformed_event', 'The command is not text.');
  if (line.length <= MAX_LINE_LENGTH) return line;
  throw new Refusal('event_too_large', `The command is longer than ${MAX_LINE_LENGTH} characters.`);
}

function lineOfWords(words: unknown[]): string | null {
  if (!words.every((word) => typeof word === 'string')) return null;
  return words.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(' ');
}

function pathsOfTool({ name, kind }: Tool, input: ToolCall['input'], cwd?: string): string[] {
  if (kind === 'shell') return [];
  const texts = /^apply_patch$/i.test(name) ? [input.command, input.input, input.patch] : [];
  const patch = texts.find((text) => typeof text === 'string') ?? '';
  return resolvePaths(pathsInPatch(patch).concat(pathsInInput(input)), cwd);
}

/** Codex also applies a patch that the model sends as a shell command, alone or after one `cd`. */
function patchedBy(line: string, commands: ShellCommand[], cwd?: string): string[] {
  const index = commands.findIndex(({ program }) => /^apply_?patch$/.test(program));
  if (index < 0) return [];
  const before = commands[index - 1];
  const folder = before?.program === 'cd' ? resolvePath(before.words[1] ?? '.', cwd) : cwd;
  return resolvePaths(pathsInPatch(line), folder);
}

/** On Windows, only Claude Code's `Bash` tool is Bash. */
function grammarOf(tool: string, harness: string, cwd = ''): 'bash' | 'powershell' {
  if (/^powershell$/i.test(tool)) return 'powershell';
  return harness !== 'claude' && isWindowsPath(cwd) ? 'powershell' : 'bash';
}
