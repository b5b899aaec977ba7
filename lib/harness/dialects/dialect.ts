import type { DecisionCode } from '../../codes.js';
import type { Refusal } from '../../refusal.js';
import type { Hook, HookHandler } from '../hook-handlers.js';

export const TOOL_KINDS = ['shell', 'read', 'write', 'mcp', 'agent', 'other'] as const;

export type ToolKind = (typeof TOOL_KINDS)[number];

export interface Tool {
  /** An MCP tool's bare name. */
  name: string;
  server: string | undefined;
  kind: ToolKind;
}

export type Payload = Readonly<Record<string, unknown>>;

/** `pre` and `post` come before and after a tool runs. */
export type Phase = 'start' | 'pre' | 'post' | 'end' | 'other';

/** `unproven`: reported as a success, which it may not be. `unreported`: the harness never says. */
export type Outcome = 'success' | 'failed' | 'unproven' | 'unreported';

/** The answer to a pre-tool event, before a dialect words it. */
export type Decision = { action: 'allow'; nudge?: string | undefined } | Objection;

export interface Objection {
  action: 'deny' | 'ask';
  code: DecisionCode;
  reason: string;
  gate?: string;
  hint?: string | undefined;
}

/** What a payload calls each thing that an event holds. */
export type FieldNames = Record<
  'event' | 'session' | 'agent' | 'cwd' | 'tool' | 'input' | 'callId',
  string
> & { harness?: string };

/** How a harness words its events, and the answers that it obeys. */
export interface Dialect {
  /** Absent where the payload, or the session's earlier events, have to say. */
  name?: string;
  fields: FieldNames;
  /** Whether it puts an `ask` to a person. The others would run the tool, or hang. */
  asks: boolean;
  /** What its post-tool event shares with the pre-tool event, where it has no call id. */
  pairsBy: 'input' | 'tool';
  /** The tool, where the payload says more than its name does. */
  toolOf?(name: string, payload: Payload): Tool | undefined;
  outcomeOf(call: { tool: Tool; input: Payload }, payload: Payload): Outcome | Refusal;
  answer(decision: Decision): object;
  /** Present where words for the model only reach it after the tool has run. */
  nudgeAfterTool?(nudge: string): object;
}

/** The dialect of a harness that has its own route, and whose hooks `hookConfig` writes. */
export interface NativeDialect<Name extends string = string> extends Dialect {
  name: Name;
  /**
   * The events that get a hook. Never list the end of a turn: when such a hook fails, the harness
   * prompts the model without end.
   */
  events: Readonly<Record<string, Phase>>;
  /** Its tools' names in lower case, with spaces between. Every route knows those of all dialects. */
  tools: Partial<Record<ToolKind | 'essential', string>>;
  /** Whether its shell tool is Bash on Windows too, and not PowerShell. */
  bashOnWindows?: boolean;
  hookHandler(hook: Hook): HookHandler;
  settingsFile: string;
  /** What the user has to do once the hooks are in that file. */
  setupNote?: string;
}

/** Claude Code's names, which other harnesses have taken over. */
export const COMMON_FIELDS: FieldNames = {
  event: 'hook_event_name',
  session: 'session_id',
  agent: 'agent_id',
  cwd: 'cwd',
  tool: 'tool_name',
  input: 'tool_input',
  callId: 'tool_use_id',
};

/** A deny or an ask in one text, as the model reads it. */
export function wordsOf({ reason, hint }: Objection): string {
  return hint === undefined ? reason : `${reason} ${hint}`;
}

export function isObject(value: unknown): value is Payload {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}
