import { Refusal } from '../refusal.js';
import type { Caller } from '../registry/caller.js';
import type { Payload, ToolKind } from './dialects/dialect.js';
import { dialectNamed } from './dialects/index.js';
import type { ToolEvent } from './event.js';
import { compiled, type CompiledMatcher, type Hit, type Matcher } from './gates/matcher.js';
import {
  isWindowsPath,
  PATHS_TOO_LONG,
  pathsFit,
  pathsInInput,
  pathsInPatch,
  resolvePath,
} from './paths.js';
import { Project } from './project.js';
import type { Session } from './sessions.js';
import { commandsOf } from './shell/commands.js';
import type { ShellCommand } from './shell/shell-command.js';
import { EXPANSION } from './shell/words.js';
import type { Change } from './shell/writes.js';
import { commandIn, folderIn, isTextList, patchIn, type Tool } from './tools.js';

/** Twice what Linux lets a harness pass to `bash -c`. */
const MAX_LINE_LENGTH = 256 * 1024;
const LINE_TOO_LONG = new Refusal(
  'event_too_large',
  `The command is longer than ${MAX_LINE_LENGTH} characters.`,
);
const UNNAMED_HARNESS = 'other';

/** One tool call, in the same terms for every harness. */
export interface ToolCall {
  /** A name that `hookConfig` takes, such as `claude`, or what another harness calls itself. */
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
  /** The files that the tool names or the line changes, resolved, with forward slashes. */
  readonly paths: readonly string[];
  readonly cwd: string | undefined;
  /** Aborts when the rules run out of time, or the harness stops waiting for them. */
  readonly signal: AbortSignal;
  /**
   * Whether a gate with this matcher in `blocks` would stop the call.
   *
   * @example
   * call.matches({ command: 'deploy' }); // also for ./deploy and bash bin/deploy
   */
  readonly matches: (matcher: Matcher) => boolean;
}

/**
 * One thing that a call does. It is a command of a shell line, a change that such a command makes,
 * a file that a tool names, or with none of these, all that the call does.
 */
export class Step {
  constructor(
    readonly command?: ShellCommand,
    readonly change?: Change,
    readonly path?: string,
    /** The offsets in `path` from which a glob is tried. */
    readonly roots?: number[],
  ) {}
}

/** What all the steps of a call have in common. */
interface Setting {
  caller: Caller;
  harness: string;
  cwd: string | undefined;
  project: Project;
  grammar: 'bash' | 'powershell';
}

/** The `session` fills in what the event leaves out. It is absent while the store is down. */
export function callOf(event: ToolEvent, caller: Caller, session?: Session): Call | Refusal {
  const { tool, input, harness = session?.harness ?? UNNAMED_HARNESS, cwd = session?.cwd } = event;
  const project = new Project(session?.cwd, cwd, session !== undefined);
  const setting = { caller, harness, cwd, project, grammar: grammarOf(tool.name, harness, cwd) };
  const inLine = tool.acts === 'shell' ? stepsOfLine(input, setting) : [];
  if (inLine instanceof Refusal) return inLine;
  const named = tool.kind === 'shell' ? [] : stepsOfFiles(tool, input, setting);
  if (named instanceof Refusal) return named;
  const steps = named.length > 0 ? inLine.concat(named) : inLine;
  return new Call(tool, input, setting, steps.length > 0 ? steps : [new Step()]);
}

export class Call implements ToolCall {
  readonly harness: string;
  readonly caller: Caller;
  readonly tool: string;
  readonly server: string | undefined;
  readonly kind: ToolKind;
  readonly commands: string[][] = [];
  readonly paths: string[] = [];
  readonly cwd: string | undefined;
  /** Whether it is a shell line that changes files. */
  readonly changesFiles: boolean = false;
  /** What each matcher has found in it. */
  hits: Map<CompiledMatcher, Hit[]> | undefined;
  /** The programs of its line. Undefined where there is no line, or a program cannot be read. */
  readonly #programs: string[] | undefined;
  #controller: AbortController | undefined;

  constructor(
    readonly used: Tool,
    readonly input: Payload,
    readonly setting: Setting,
    readonly steps: Step[],
  ) {
    this.harness = setting.harness;
    this.caller = setting.caller;
    this.tool = used.name;
    this.server = used.server;
    this.kind = used.kind;
    this.cwd = setting.cwd;
    // The wrappers of a single step are not among the steps.
    let programs: string[] | undefined =
      steps[0]!.command && !steps[0]!.command.parent ? [] : undefined;
    for (const { command, change, path } of steps) {
      if (change) this.changesFiles = true;
      if (command?.form === 'unparsed' || EXPANSION.test(command?.program ?? ''))
        programs = undefined;
      else if (command) programs?.push(command.program);
      if (command?.words.length && (!change || steps.length === 1))
        this.commands.push(command.words);
      if (path !== undefined) this.paths.push(path);
    }
    this.#programs = programs;
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  /** A getter, so that a rule may take it out of its argument. */
  get matches(): ToolCall['matches'] {
    return (matcher) => compiled(matcher).hitsOf(this).length > 0;
  }

  abort(): void {
    (this.#controller ??= new AbortController()).abort();
  }

  /** A quick test, which spares most matchers a look at each step. */
  mayRun(program: string): boolean {
    return this.#programs?.includes(program) ?? true;
  }

  /** An MCP tool that writes a file is of both kinds. */
  isOfKind(kind: ToolKind): boolean {
    return kind === this.kind || kind === this.used.acts || (kind === 'mcp' && !!this.server);
  }

  /** The call as it would be if this step were all that it did. */
  narrowedTo(step: Step): ToolCall {
    if (this.steps.length === 1) return this;
    const input = step.command ? { command: step.command.words.join(' ') } : this.input;
    return new Call(this.used, input, this.setting, [step]);
  }
}

function stepsOfLine(input: Payload, { harness, project, grammar }: Setting): Step[] | Refusal {
  const line = lineOf(commandIn(input));
  if (typeof line !== 'string') return line ?? [];
  const given = folderIn(input);
  if (given !== undefined && !pathsFit([given])) return PATHS_TOO_LONG;
  const commands = commandsOf(line, {
    grammar,
    folder: given === undefined ? project.cwd : resolvePath(given, project.cwd),
    project: project.folder,
    ignoresErrexit: dialectNamed(harness)?.ignoresErrexit === true,
  });
  if (commands instanceof Refusal) return commands;

  const steps: Step[] = [];
  for (const command of commands) {
    steps.push(new Step(command));
    for (const change of command.changes) {
      if (project.isScratch(change.path)) continue;
      const path = change.how === 'within' ? undefined : change.path;
      steps.push(new Step(command, change, path, path ? project.rootsOf(path) : undefined));
    }
  }
  return steps;
}

function stepsOfFiles({ acts }: Tool, input: Payload, { project }: Setting): Step[] | Refusal {
  const writes = acts === 'write';
  const paths = pathsInPatch((writes && patchIn(input)) || '').concat(pathsInInput(input, writes));
  if (!pathsFit(paths, project.cwd)) return PATHS_TOO_LONG;
  return paths.map((given) => {
    const path = resolvePath(given, project.cwd);
    return new Step(undefined, undefined, path, project.rootsOf(path));
  });
}

function lineOf(command: unknown): string | Refusal | undefined {
  if (command === undefined) return undefined;
  const line = isTextList(command) ? lineOfWords(command) : command;
  if (typeof line !== 'string') return new Refusal('malformed_event', 'The command is not text.');
  return line.length <= MAX_LINE_LENGTH ? line : LINE_TOO_LONG;
}

function lineOfWords(words: string[]): string {
  // Quoting may make text four times as long, so what is too long already is left as it is.
  const plain = words.join(' ');
  if (plain.length > MAX_LINE_LENGTH) return plain;
  return words.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(' ');
}

function grammarOf(tool: string, harness: string, cwd = ''): Setting['grammar'] {
  if (tool.toLowerCase() === 'powershell') return 'powershell';
  return isWindowsPath(cwd) && !dialectNamed(harness)?.bashOnWindows ? 'powershell' : 'bash';
}
