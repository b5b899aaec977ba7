import type { FloodDecision } from '../registry/budget.js';
import type { Caller } from '../registry/caller.js';

export interface CallContext {
  /** Who made this call, with the harness session and subagent where they are known. */
  caller: Caller;
  /** What the router's `flood` guard decided. Only a `tools/call` has a decision. */
  flood: FloodDecision | undefined;
}

/** Keyed by the object that each SDK passes from the transport to the handler untouched. */
const contexts = new WeakMap<object, CallContext>();

export function carryContext<Carrier extends object>(carrier: Carrier, context: CallContext) {
  contexts.set(carrier, context);
  return carrier;
}

/**
 * Who is calling a handler, and how much of their budget is left. Pass it the handler's last
 * argument, under either SDK.
 *
 * @example
 * server.registerTool('search', { inputSchema }, async ({ query }, ctx) => {
 *   const { caller, flood } = callContext(ctx);
 *   return search(caller.principal, query, { limit: flood?.softCapped ? 3 : 50 });
 * });
 */
export function callContext(ctx: object): CallContext {
  const { http, requestInfo } = (ctx ?? {}) as { http?: { req?: object }; requestInfo?: object };
  const carrier = http?.req ?? requestInfo;
  const context = carrier && contexts.get(carrier);
  if (context) return context;
  throw new TypeError(
    'callContext: pass the last argument of a handler that mcpSessionRouter is serving.',
  );
}
