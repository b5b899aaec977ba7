import { hash } from 'node:crypto';
import { andThen, type Awaitable } from '../awaitable.js';
import type { Core } from '../registry/core.js';
import { type SessionCaller, writeSession } from '../registry/harness-sessions.js';
import { idOf } from '../registry/identity.js';
import type { Fields } from '../store/contract.js';
import { Call } from './call.js';
import type { Dialect, HookEvent, ToolEvent } from './dialects/dialect.js';
import type { Folders } from './gates/matcher.js';
import { foldersUpFrom, resolvePath } from './paths.js';
import { Refusal } from './refusal.js';

const UNNAMED_HARNESS = 'other';

/** A session's record, apart from its gates. */
export type SessionFields = Fields & {
  harness?: string;
  cwd?: string;
  startedAt?: number;
  /** 1 once the harness has announced a start. */
  announced?: number;
  /** 0 while the session runs. */
  endedAt?: number;
  checkedAt?: number;
  checkedTool?: string;
  lastBlock?: string;
  blockCount?: number;
  /** Words for the model that wait for the next post-tool event. */
  nudge?: string;
};

/** Notes an event in its session, which any event creates, and gives the session's record. */
export function recordEvent(
  core: Core,
  caller: SessionCaller,
  event: HookEvent,
): Awaitable<SessionFields> {
  const now = core.now();
  return andThen(writeSession(core, caller, { set: traceOf(event, now) }), ({ fields }) => {
    const lacks = (name: 'harness' | 'cwd') => event[name] !== undefined && !(name in fields);
    if ('startedAt' in fields && !lacks('harness') && !lacks('cwd')) return fields;

    const set: Record<string, string | number> = 'startedAt' in fields ? {} : { startedAt: now };
    if (lacks('harness')) set.harness = event.harness!;
    if (lacks('cwd')) set.cwd = event.cwd!;
    const written = writeSession(core, caller, { set, add: { revision: 0 } });
    return andThen(written, (result) => result.fields);
  });
}

function traceOf(event: HookEvent, now: number): Fields | undefined {
  switch (event.phase) {
    case 'start':
      return { announced: 1, endedAt: 0 };
    case 'pre':
      return { checkedAt: now, checkedTool: idOf(event.tool.name)!, endedAt: 0 };
    case 'end':
      return { endedAt: now };
    default:
      return undefined;
  }
}

/** `fields` are absent while the store is down. */
export function callOf(event: ToolEvent, caller: SessionCaller, fields?: SessionFields): Call {
  const harness = event.harness ?? fields?.harness ?? UNNAMED_HARNESS;
  return new Call(event, harness, caller, event.cwd ?? fields?.cwd);
}

/** Claude Code's `cwd` follows a `cd`, so globs are also tried from where the session began. */
export function foldersOf({ cwd }: Call, fields: SessionFields | undefined): Folders {
  let folders: string[] | undefined;
  function find(): string[] {
    if (cwd === undefined) return [];
    const current = resolvePath('.', cwd);
    if (!fields) return foldersUpFrom(current);
    return fields.cwd && fields.cwd !== cwd ? [current, resolvePath('.', fields.cwd)] : [current];
  }
  return () => (folders ??= find());
}

/** What ties a call's post-tool event to its pre-tool event. It keeps none of the input. */
export function runKeyOf({ callId }: ToolEvent, call: Call, { pairsBy }: Dialect): string {
  if (callId !== undefined) return callId;
  const { caller, server, tool, input, paths } = call;
  // A person may edit what a write puts in its file before it runs.
  const subject = call.kind === 'shell' ? input.command : call.kind === 'write' ? paths : input;
  const traits = [caller.agent, server, tool, pairsBy === 'input' ? subject : undefined];
  try {
    return hash('sha256', JSON.stringify(traits), 'base64url');
  } catch {
    throw new Refusal('event_too_large', "The tool's input is nested too deeply.");
  }
}
