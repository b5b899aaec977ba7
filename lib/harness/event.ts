import { z } from 'zod';
import { Refusal } from '../refusal.js';
import { idOf } from '../registry/identity.js';
import {
  type Dialect,
  type FieldNames,
  isObject,
  type NativeDialect,
  type Outcome,
  type Payload,
  type Phase,
  type Tool,
  type ToolKind,
} from './dialects/dialect.js';
import { DIALECTS } from './dialects/index.js';
import { MAX_PATH_LENGTH } from './paths.js';

const MAX_NAME_LENGTH = 512;

/** One of the router's paths. A neutral one takes a single phase, and a native one takes all. */
export type Route =
  { dialect: Dialect; phase: Phase } | { dialect: NativeDialect; phase?: undefined };

interface Sender {
  dialect: Dialect;
  /** Absent where the session's earlier events have to say. */
  harness: string | undefined;
  session: string | undefined;
  agent: string | undefined;
  cwd: string | undefined;
}

export interface ToolEvent extends Sender {
  tool: Tool;
  input: Payload;
  callId: string | undefined;
}

export type HookEvent =
  | (Sender & { phase: 'start' | 'end' | 'other' })
  | (ToolEvent & { phase: 'pre' })
  | (ToolEvent & { phase: 'post'; outcome: Outcome });

const KINDS = new Map(
  DIALECTS.flatMap(({ tools }) => Object.entries(tools)).flatMap(([kind, names]) =>
    names.split(' ').map((name) => [name, kind as ToolKind | 'essential']),
  ),
);

const id = z.union([z.string(), z.number()], 'expected text').nullish();
const senderSchema = z.object({
  session: id,
  agent: id,
  harness: z.string().nullish(),
  cwd: z.string().max(MAX_PATH_LENGTH).nullish(),
});
const toolSchema = z.object({
  tool: z.string().trim().min(1).max(MAX_NAME_LENGTH),
  // A free-form tool's input is text.
  input: z
    .custom<string | Payload>(
      (value) => typeof value === 'string' || isObject(value),
      'expected an object',
    )
    .nullish(),
  callId: id,
});

/** Undefined where neither the payload nor the header says. */
export function phaseOf(route: Route, payload: unknown, eventHeader: unknown): Phase | undefined {
  if (route.phase) return route.phase;
  const { events, fields } = route.dialect;
  const given = (isObject(payload) ? payload[fields.event] : undefined) ?? eventHeader;
  if (typeof given === 'string' && Object.hasOwn(events, given)) return events[given];
  const name = typeof given === 'string' ? given.trim().toLowerCase() : '';
  for (const event in events) if (event.toLowerCase() === name) return events[event];
  return name === '' ? undefined : 'other';
}

/** As much of an unread body as names its event. Harnesses put that name before the tool's input. */
export function payloadOfStart({ dialect }: Route, start: string): unknown {
  const match = new RegExp(`"${dialect.fields.event}"\\s*:\\s*"\\w+"`).exec(start);
  try {
    return match && JSON.parse(`${start.slice(0, match.index + match[0].length)}}`);
  } catch {
    // It was a member of some inner object.
    return undefined;
  }
}

/** Puts a payload in the same terms for every harness, or names what is wrong with it. */
export function readEvent(
  route: Route,
  payload: unknown,
  eventHeader: unknown,
): HookEvent | Refusal {
  const { dialect } = route;
  const { fields } = dialect;
  const phase = phaseOf(route, payload, eventHeader);
  if (!phase) return malformed(`The event has no "${fields.event}".`);
  if (!isObject(payload)) return malformed('The event is malformed (expected object).');

  const from = parse(senderSchema, fields, {
    session: payload[fields.session],
    agent: payload[fields.agent],
    harness: fields.harness && payload[fields.harness],
    cwd: payload[fields.cwd],
  });
  if (from instanceof Refusal) return from;
  const harness = dialect.name ?? idOf(from.harness?.trim().toLowerCase());
  const [session, agent, cwd] = [idOf(from.session), idOf(from.agent), from.cwd || undefined];
  if (phase !== 'pre' && phase !== 'post') return { phase, dialect, harness, session, agent, cwd };

  const call = parse(toolSchema, fields, {
    tool: payload[fields.tool],
    input: payload[fields.input],
    callId: payload[fields.callId],
  });
  if (call instanceof Refusal) return call;
  const tool = dialect.toolOf?.(call.tool, payload) ?? toolNamed(call.tool);
  if (tool.name.length + (tool.server?.length ?? 0) > 2 * MAX_NAME_LENGTH) {
    return malformed("The tool's name is too long.");
  }
  const input = typeof call.input === 'string' ? { command: call.input } : (call.input ?? {});
  const callId = idOf(call.callId);
  const event: HookEvent = {
    phase: 'pre',
    dialect,
    harness,
    session,
    agent,
    cwd,
    tool,
    input,
    callId,
  };
  if (phase === 'pre') return event;
  const outcome = dialect.outcomeOf(event, payload);
  return outcome instanceof Refusal ? outcome : { ...event, phase, outcome };
}

/** Without such a tool an agent can neither find the prerequisite nor give up. */
export function isEssential({ kind, name }: Tool): boolean {
  return kind === 'other' && KINDS.get(name.toLowerCase()) === 'essential';
}

function toolNamed(name: string): Tool {
  const mcp = /^mcp__(.+?)__(.+)$/s.exec(name) ?? /^mcp_([^_]+)_(.+)$/s.exec(name);
  if (mcp) return { name: mcp[2]!, server: mcp[1], kind: 'mcp' };
  const kind = KINDS.get(name.toLowerCase()) ?? 'other';
  return { name, server: undefined, kind: kind === 'essential' ? 'other' : kind };
}

function parse<T>(schema: z.ZodType<T>, fields: FieldNames, values: object): T | Refusal {
  const result = schema.safeParse(values);
  if (result.success) return result.data;
  const { path, message } = result.error.issues[0]!;
  const field = fields[path[0] as keyof FieldNames];
  return malformed(`The event's "${field}" is malformed (${message}).`);
}

function malformed(detail: string): Refusal {
  return new Refusal('malformed_event', detail);
}
