import { z } from 'zod';
import { isPending } from '../../awaitable.js';
import type { Call, Step, ToolCall } from '../call.js';
import { TOOL_KINDS, type ToolKind } from '../dialects/dialect.js';
import { CommandPattern, type Match } from '../shell/command-pattern.js';
import type { ShellCommand } from '../shell/commands.js';
import { compileGlob, UnsupportedGlob } from './glob.js';

/** All the fields that are given must match. */
export interface MatcherFields {
  kind?: ToolKind;
  /** A name or a glob. An MCP tool matches by its bare name, or as `mcp__server__tool`. */
  tool?: string;
  /** Words, such as `'git push'`, that one command of a shell line begins with. */
  command?: string;
  /** A glob: absolute, or relative to the folder in which the session works. */
  path?: string;
  /** `claude`, `codex`, `gemini`, or what another harness calls itself. */
  harness?: string;
  /** In `openedBy`: opens the gate without proof of success. A reported failure still does not. */
  outcome?: 'any';
}

/**
 * Picks out tool calls, by their fields or by a synchronous predicate.
 *
 * @example
 * const migrations: Matcher = { kind: 'write', path: 'db/migrations/**' };
 */
export type Matcher = MatcherFields | ((call: ToolCall) => boolean);

export interface CompiledMatcher {
  anyOutcome: boolean;
  /** Names it in the session's state, where the tool's name would say too little. */
  label: string | undefined;
  matchesCall(call: Call): boolean;
  matchStep(step: Step, call: Call): Match;
}

/** A fault in one of the app's predicates. Its message is fit for the model to read. */
export class PredicateError extends Error {}

/** `restricts`: it is listed in `blocks` or `closedBy`. */
type Role = 'restricts' | 'opens';

const glob = z
  .string()
  .min(1)
  .refine((text) => !text.startsWith('!'), 'a glob cannot be negated; use a predicate');

/** Either mistake would match no path, and leave the gate open in silence. */
const pathGlob = glob
  .refine((text) => !/\\[\p{L}\d_.*]/u.test(text), 'write folders with "/", also for Windows')
  .refine(
    (text) => !text.startsWith('~/'),
    'the home folder is not known here; use "**/" for "~/"',
  );

const fieldsSchema = z.strictObject({
  kind: z.enum(TOOL_KINDS).optional(),
  tool: glob.optional(),
  command: z
    .string()
    .regex(/^\s*[^\s;&|*"'][^;&|*"']*$/, 'expected plain words, such as "git push"')
    .optional(),
  path: pathGlob.optional(),
  harness: z.string().min(1).toLowerCase().optional(),
  outcome: z.literal('any').optional(),
});

export function matchersOption(role: Role) {
  const matcher = z.unknown().transform((given, context): CompiledMatcher => {
    if (typeof given === 'function') return fromPredicate(given as Predicate, role);
    const { data, error } = fieldsSchema.safeParse(given);
    for (const { path, message } of error?.issues ?? []) {
      context.addIssue({ code: 'custom', path, message });
    }
    if (data?.outcome && role !== 'opens') context.addIssue('"outcome" belongs in "openedBy"');
    if (data?.command && data.path) context.addIssue('give "command" or "path", not both');
    if (!data) return z.NEVER;
    // It would match every call, and a gate never blocks its own prerequisite.
    if (role === 'opens' && !(data.kind || data.tool || data.command || data.path)) {
      context.addIssue('each matcher in "openedBy" needs a "kind", "tool", "command" or "path"');
    }
    try {
      return fromFields(data, role);
    } catch (error) {
      if (!(error instanceof UnsupportedGlob)) throw error;
      context.addIssue(error.message);
      return z.NEVER;
    }
  });
  return z.array(matcher);
}

type Predicate = (call: ToolCall) => unknown;

function fromPredicate(predicate: Predicate, role: Role): CompiledMatcher {
  function test(call: ToolCall): boolean {
    let result: unknown;
    try {
      result = predicate(call);
    } catch (cause) {
      throw new PredicateError("A gate's predicate threw.", { cause });
    }
    if (!isPending(result)) return Boolean(result);
    result.then(undefined, () => {});
    throw new PredicateError("A gate's predicate is async, which only a rule may be.");
  }
  // An opener is asked about each step, or `npm test; git push` would pass as the prerequisite.
  return {
    anyOutcome: false,
    label: undefined,
    matchesCall: (call) => role === 'opens' || test(call),
    matchStep: (step, call) =>
      anyStep(step) === 'yes' && (role !== 'opens' || test(call.narrowedTo(step))) ? 'yes' : 'no',
  };
}

function fromFields(fields: MatcherFields, role: Role): CompiledMatcher {
  const { kind, harness, command, path } = fields;
  const matchesTool = fields.tool === undefined ? undefined : toolTest(fields.tool);
  const patchesCount = kind === 'write' && role === 'restricts';
  return {
    anyOutcome: fields.outcome === 'any',
    label: command,
    matchesCall: (call) =>
      (kind === undefined || kind === call.kind || (patchesCount && appliesPatch(call))) &&
      (harness === undefined || harness === call.harness) &&
      (matchesTool === undefined || matchesTool(call)),
    matchStep: command ? commandTest(command, role) : path ? pathTest(path, role) : anyStep,
  };
}

/** A wrapper is judged by the commands that it runs. */
function anyStep({ command }: Step): Match {
  return command?.form === 'wrapper' ? 'no' : 'yes';
}

/** The only paths that a shell line has are those of a patch. */
function appliesPatch({ kind, paths }: Call): boolean {
  return kind === 'shell' && paths.length > 0;
}

function toolTest(pattern: string): (call: Call) => boolean {
  // Codex writes the hyphens of an MCP name as underscores.
  const spellings = new Set([pattern, pattern.replaceAll('-', '_')]);
  const globs = [...spellings].map((text) => compileGlob(text, { bash: true }));
  const matches = (name: string) => globs.some((glob) => glob(name));
  return ({ tool, server }) =>
    matches(tool) ||
    (server !== undefined &&
      (matches(`mcp__${server}__${tool}`) || matches(`mcp_${server}_${tool}`)));
}

function commandTest(words: string, role: Role): CompiledMatcher['matchStep'] {
  const pattern = new CommandPattern(words);
  if (role === 'restricts') {
    return ({ command }, { kind, input }) => {
      if (command) return pattern.match(command);
      const hidesCommand = kind === 'shell' && !(input.command ?? input.cmd);
      return hidesCommand ? 'maybe' : 'no';
    };
  }
  // All that `bash test.sh` runs is part of that prerequisite. A wrapper may run thousands of
  // commands, so it is judged once.
  const wrappers = new WeakMap<ShellCommand, boolean>();
  function isInside({ parent }: ShellCommand): boolean {
    if (!parent) return false;
    const inside = wrappers.get(parent) ?? (pattern.match(parent) === 'yes' || isInside(parent));
    wrappers.set(parent, inside);
    return inside;
  }
  return ({ command }) => (!command ? 'no' : isInside(command) ? 'yes' : pattern.match(command));
}

function pathTest(pattern: string, role: Role): CompiledMatcher['matchStep'] {
  const matches = compileGlob(pattern.endsWith('/') ? `${pattern}**` : pattern);
  return ({ path, roots }, { kind, paths }) => {
    if (path !== undefined) return matches(path, roots) ? 'yes' : 'no';
    const hidesPath = kind === 'write' && paths.length === 0;
    return hidesPath && role === 'restricts' ? 'maybe' : 'no';
  };
}
