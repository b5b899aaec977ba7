import { andThen, type Awaitable } from '../awaitable.js';
import type { Core } from '../registry/core.js';
import { type SessionCaller, writeSession } from '../registry/harness-sessions.js';
import { idOf } from '../registry/identity.js';
import type { Fields } from '../store/contract.js';
import type { HookEvent } from './dialects/dialect.js';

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
