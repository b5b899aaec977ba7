import { andThen, type Awaitable } from '../../awaitable.js';
import type { AnnouncedCall } from '../../registry/announced-calls.js';
import type { Caller } from '../../registry/caller.js';
import { idOf } from '../../registry/identity.js';
import { type CallContext, uncharged } from '../call-context.js';
import type { McpSettings } from '../options.js';
import type { Params, RpcRequest } from '../protocol/messages.js';
import type { Visit } from './visit.js';

/** Enough of a session id to tell sessions apart, and too little to use one. */
const FLOOD_KEY_LENGTH = 12;

export interface Admission {
  context: CallContext;
  /** The call is over budget. These words tell the model when to retry. */
  refusal?: string | undefined;
}

/** Works out which subagent made a `tools/call`, and charges it, unless its hook already has. */
export function admitCall(
  { core, flood }: McpSettings,
  visit: Visit,
  { method, params }: RpcRequest,
  mcpSessionId?: string,
): Awaitable<Admission> {
  if (method !== 'tools/call') return { context: uncharged(visit.caller) };
  const meta = params?._meta;
  const callId = meta?.['claudecode/toolUseId'] ?? meta?.callId;
  const announcement =
    typeof callId === 'string' ? core.announcedCalls.redeem(visit.caller, callId) : undefined;

  return andThen(announcement, (announced) => {
    const named = announced ?? codexThread(meta, visit.caller);
    const caller = named
      ? { ...visit.caller, session: named.session, agent: named.agent }
      : visit.caller;
    if (!flood) return { context: uncharged(caller) };
    if (announced?.paid?.guard === flood.id) {
      return { context: { caller, flood: announced.paid.decision } };
    }
    const attributed = named !== undefined || caller.agent !== undefined;
    const key = attributed ? undefined : mcpSessionId?.slice(0, FLOOD_KEY_LENGTH);
    return andThen(flood.charge(caller, visit.req, key), (verdict) => ({
      context: { caller, flood: verdict?.decision },
      refusal: verdict?.refusal,
    }));
  });
}

function codexThread(meta: Params['_meta'], caller: Caller): AnnouncedCall | undefined {
  if (typeof meta?.sessionId !== 'string' || typeof meta.threadId !== 'string') return undefined;
  // The main thread has the id of its session.
  const agent = meta.threadId === meta.sessionId ? undefined : idOf(meta.threadId);
  return { session: caller.session ?? idOf(meta.sessionId), agent: agent ?? caller.agent };
}
