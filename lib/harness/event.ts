import * as z from 'zod';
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
  TOOL_KINDS,
} from './dialects/dialect.js';
import { DIALECTS } from './dialects/index.js';
import { MAX_PATH_LENGTH } from './paths.js';
import { judgeTool, type Tool, type ToolKinds, toolNamed } from './tools.js';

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
  /** The session that started this one, where a subagent has a session of its own. */
  parent: string | undefined;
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

const id = z.union([z.string(), z.number()], 'expected text').nullish();
const senderSchema = z.object({
  session: id,
  agent: id,
  parent: id,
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
  kind: z.string().trim().toLowerCase().pipe(z.enum(TOOL_KINDS)).nullish(),
});

/**
 * The route that a payload belongs on. Some harnesses load the settings of another, and people
 * copy settings from one to the next.
 */
export function routeFor(route: Route, payload: unknown): Route {
  if (route.phase || !isObject(payload) || route.dialect.recognises(payload)) return route;
  const knowsEvent = (dialect: NativeDialect) =>
    phaseOf({ dialect }, payload, undefined) !== 'other';
  const dialect =
    DIALECTS.find((each) => each.recognises(payload) && knowsEvent(each)) ??
    [route.dialect, ...DIALECTS].find(knowsEvent);
  return dialect ? { dialect } : route;
}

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
  sent: unknown,
  eventHeader: unknown,
  kinds: ToolKinds,
): HookEvent | Refusal {
  const { dialect } = route;
  const { fields } = dialect;
  const payload = dialect.translate && isObject(sent) ? dialect.translate(sent) : sent;
  const phase = phaseOf(route, payload, eventHeader);
  if (!phase) return malformed(`The event has no "${fields.event}".`);
  if (!isObject(payload)) return malformed('The event is malformed (expected object).');

  const from = parse(senderSchema, fields, {
    session: payload[fields.session],
    agent: payload[fields.agent],
    parent: fields.parent && payload[fields.parent],
    harness: fields.harness && payload[fields.harness],
    cwd: payload[fields.cwd],
  });
  if (from instanceof Refusal) return from;
  const harness = dialect.name ?? idOf(from.harness?.trim().toLowerCase());
  const [session, agent, cwd] = [idOf(from.session), idOf(from.agent), from.cwd || undefined];
  const parent = idOf(from.parent);
  if (phase !== 'pre' && phase !== 'post')
    return { phase, dialect, harness, session, agent, parent, cwd };

  const call = parse(toolSchema, fields, {
    tool: payload[fields.tool],
    input: payload[fields.input],
    callId: payload[fields.callId],
    kind: fields.kind && payload[fields.kind],
  });
  if (call instanceof Refusal) return call;
  const named = dialect.toolOf?.(call.tool, payload) ?? toolNamed(call.tool);
  if (named.name.length + (named.server?.length ?? 0) > 2 * MAX_NAME_LENGTH) {
    return malformed("The tool's name is too long.");
  }
  const input = typeof call.input === 'string' ? { command: call.input } : (call.input ?? {});
  const tool = judgeTool(named, input, kinds, call.kind ?? undefined);
  const callId = idOf(call.callId);
  const event: HookEvent = {
    phase: 'pre',
    dialect,
    harness,
    session,
    agent,
    parent,
    cwd,
    tool,
    input,
    callId,
  };
  if (phase === 'pre') return event;
  const outcome = dialect.outcomeOf(event, payload);
  return outcome instanceof Refusal ? outcome : { ...event, phase, outcome };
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
