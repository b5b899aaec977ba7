import type { FloodDecision } from '../registry/budget.js';
import type { Caller } from '../registry/caller.js';

export interface CallContext {
  /** Who made this call, with the harness session and subagent where they are known. */
  caller: Caller;
  /** What the router's `flood` guard decided. Only a `tools/call` has a decision. */
  flood: FloodDecision | undefined;
}

/** Where the context rides, on the object that each SDK passes from transport to handler. */
export const CONTEXT = Symbol('sessionward.callContext');

export interface Carrier {
  readonly [CONTEXT]: CallContext;
}

export function uncharged(caller: Caller): CallContext {
  return { caller, flood: undefined };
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
  const { http, requestInfo } = (ctx ?? {}) as { http?: { req?: Carrier }; requestInfo?: Carrier };
  const context = (http?.req ?? requestInfo)?.[CONTEXT];
  if (context) return context;
  throw new TypeError(
    'callContext: pass the last argument of a handler that mcpSessionRouter is serving.',
  );
}
