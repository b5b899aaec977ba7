import { Refusal } from '../refusal.js';
import type { Caller } from '../registry/caller.js';
import type { Payload, Tool, ToolKind } from './dialects/dialect.js';
import { dialectNamed } from './dialects/index.js';
import type { ToolEvent } from './event.js';
import {
  isWindowsPath,
  namesOf,
  offsetsUnder,
  pathsInInput,
  pathsInPatch,
  resolvePath,
  resolvePaths,
} from './paths.js';
import type { Session } from './sessions.js';
import { commandsOf, type ShellCommand } from './shell/commands.js';

/** Twice what Linux lets a harness pass to `bash -c`. */
const MAX_LINE_LENGTH = 256 * 1024;
const LINE_TOO_LONG = new Refusal(
  'event_too_large',
  `The command is longer than ${MAX_LINE_LENGTH} characters.`,
);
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
  /** The offsets in `path` from which a glob is tried. */
  roots?: number[];
}

/** The `session` fills in what the event leaves out. It is absent while the store is down. */
export function callOf(event: ToolEvent, caller: Caller, session?: Session): Call | Refusal {
  const { tool, input, harness = session?.harness ?? UNNAMED_HARNESS, cwd = session?.cwd } = event;
  const line = tool.kind === 'shell' ? lineOf(input) : undefined;
  if (line instanceof Refusal) return line;
  const commands = line === undefined ? [] : commandsOf(line, grammarOf(tool.name, harness, cwd));
  const paths = line === undefined ? pathsOfTool(tool, input, cwd) : patchedBy(line, commands, cwd);
  if (paths instanceof Refusal) return paths;

  const steps = commands
    .map((command): Step => ({ command }))
    .concat(fileSteps(paths, cwd, session));
  return new Call(event, caller, harness, cwd, steps.length > 0 ? steps : [{}]);
}

export class Call implements ToolCall {
  readonly tool: string;
  readonly server: string | undefined;
  readonly kind: ToolKind;
  readonly input: Payload;
  readonly commands: string[][] = [];
  readonly paths: string[] = [];
  #controller: AbortController | undefined;

  constructor(
    { tool, input }: ToolEvent,
    readonly caller: Caller,
    readonly harness: string,
    readonly cwd: string | undefined,
    readonly steps: Step[],
  ) {
    this.tool = tool.name;
    this.server = tool.server;
    this.kind = tool.kind;
    this.input = input;
    for (const { command, path } of steps) {
      if (command?.words.length) this.commands.push(command.words);
      if (path !== undefined) this.paths.push(path);
    }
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

function lineOf(input: Payload): string | Refusal | undefined {
  const command = input.command ?? input.cmd ?? undefined;
  const line = Array.isArray(command) ? lineOfWords(command) : command;
  if (line === undefined) return undefined;
  if (typeof line !== 'string') return new Refusal('malformed_event', 'The command is not text.');
  return line.length <= MAX_LINE_LENGTH ? line : LINE_TOO_LONG;
}

function lineOfWords(words: unknown[]): string | null {
  if (!words.every((word) => typeof word === 'string')) return null;
  // Quoting may make text four times as long, so what is too long already is left as it is.
  const plain = words.join(' ');
  if (plain.length > MAX_LINE_LENGTH) return plain;
  return words.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(' ');
}

function grammarOf(tool: string, harness: string, cwd = ''): 'bash' | 'powershell' {
  if (/^powershell$/i.test(tool)) return 'powershell';
  return isWindowsPath(cwd) && !dialectNamed(harness)?.bashOnWindows ? 'powershell' : 'bash';
}

function pathsOfTool({ name, kind }: Tool, input: Payload, cwd?: string): string[] | Refusal {
  if (kind === 'shell') return [];
  const texts = /^apply_patch$/i.test(name) ? [input.command, input.input, input.patch] : [];
  const patch = texts.find((text) => typeof text === 'string') ?? '';
  return resolvePaths(pathsInPatch(patch).concat(pathsInInput(input)), cwd);
}

/** Codex also applies a patch that the model sends as a shell command, alone or after one `cd`. */
function patchedBy(line: string, commands: ShellCommand[], cwd?: string): string[] | Refusal {
  const index = commands.findIndex(({ program }) => /^apply_?patch$/.test(program));
  if (index < 0) return [];
  const before = commands[index - 1];
  const folder = before?.program === 'cd' ? resolvePath(before.words[1] ?? '.', cwd) : cwd;
  return resolvePaths(pathsInPatch(line), folder);
}

/**
 * Claude Code's `cwd` follows a `cd`, so globs are also tried from where the session began. While
 * the store is down, that could be any folder above.
 */
function fileSteps(paths: string[], cwd: string | undefined, session?: Session): Step[] {
  if (paths.length === 0) return [];
  const folders = cwd === undefined ? [] : [...new Set([cwd, session?.cwd ?? cwd])].map(namesOf);
  return paths.map((path) => {
    const under = (names: string[]) =>
      offsetsUnder(names, path).slice(session ? names.length - 1 : 0);
    return { path, roots: [0].concat(...folders.map(under)) };
  });
}
