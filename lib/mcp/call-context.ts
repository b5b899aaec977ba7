import type { Request as ExpressRequest } from 'express';
import type { AnnouncedCall } from '../registry/announced-calls.js';
import type { FloodDecision } from '../registry/budget.js';
import type { Caller } from '../registry/caller.js';
import { idOf } from '../registry/identity.js';
import type { McpSettings } from './options.js';
import type { Params, RpcRequest } from './protocol.js';
import type { AuthInfo, Visit } from './visit.js';

/** Enough of a session id to tell sessions apart, and too little to use one. */
const FLOOD_KEY_LENGTH = 12;

export interface CallContext {
  /** Who made this call, with the harness session and subagent where they are known. */
  caller: Caller;
  /** What the router's `flood` guard decided. Only a `tools/call` has a decision. */
  flood: FloodDecision | undefined;
}

/** Where the context rides, on the object that each SDK passes from transport to handler. */
export const CONTEXT = Symbol('sessionward.callContext');

interface Carrier {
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

/**
 * Works out which subagent made a `tools/call`, and charges it, unless its hook already has. A call
 * that is over budget gets words that tell the model when to retry.
 */
export async function chargeCall(
  { core, flood }: McpSettings,
  visit: Visit,
  { method, params }: RpcRequest,
  mcpSessionId?: string,
): Promise<CallContext | { refusal: string }> {
  if (method !== 'tools/call') return uncharged(visit.caller);
  const meta = params?._meta;
  const callId = meta?.['claudecode/toolUseId'] ?? meta?.callId;
  const announced =
    typeof callId === 'string' ? await core.announcedCalls.redeem(visit.caller, callId) : undefined;
  const named = announced ?? codexThread(meta, visit.caller);
  const caller = named
    ? { ...visit.caller, session: named.session, agent: named.agent }
    : visit.caller;
  if (!flood) return uncharged(caller);
  const paid = flood.redeem(announced?.paid);
  if (paid) return { caller, flood: paid };

  const attributed = named !== undefined || caller.agent !== undefined;
  const key = attributed ? undefined : mcpSessionId?.slice(0, FLOOD_KEY_LENGTH);
  const tool = typeof params?.name === 'string' ? params.name : undefined;
  const use = { tool, input: params?.arguments, key };
  const { decision, refusal } = (await flood.charge(caller, visit.req, use)) ?? {};
  return refusal === undefined ? { caller, flood: decision } : { refusal };
}

function codexThread(meta: Params['_meta'], caller: Caller): AnnouncedCall | undefined {
  if (typeof meta?.sessionId !== 'string' || typeof meta.threadId !== 'string') return undefined;
  // The main thread has the id of its session.
  const agent = meta.threadId === meta.sessionId ? undefined : idOf(meta.threadId);
  return { session: caller.session ?? idOf(meta.sessionId), agent: agent ?? caller.agent };
}

/** What a transport passes to an SDK beside each request. */
export interface Extra {
  authInfo?: AuthInfo | undefined;
  /** For v1. */
  requestInfo?: RequestInfo;
  /** For v2. */
  request?: Request;
  classification?: { era: 'modern'; revision: string };
  closeSSEStream?: () => void;
  closeStandaloneSSEStream?: () => void;
}

export function extraOf({ req, authInfo, caller }: Visit, context = uncharged(caller)): Extra {
  const requestInfo = new RequestInfo(req, context);
  // Building a Request costs more than the rest of a call, and few handlers look at it.
  const request = new Proxy({ requestInfo }, BUILD_ON_FIRST_USE) as unknown as Request;
  return { authInfo, requestInfo, request };
}

/** The request's URL and headers. The body has been read, so it is left out. */
export function webRequestOf(req: ExpressRequest, signal?: AbortSignal): Request {
  const headers: [string, string][] = [];
  for (const [name, value] of Object.entries(req.headers)) {
    // HTTP/2's pseudo-headers are not valid names.
    if (value !== undefined && !name.startsWith(':')) headers.push([name, String(value)]);
  }
  return new Request(urlOf(req), { method: req.method, headers, signal });
}

class RequestInfo implements Carrier {
  readonly headers: ExpressRequest['headers'];
  readonly #req: ExpressRequest;
  readonly #context: CallContext;
  #webRequest: Request | undefined;

  constructor(req: ExpressRequest, context: CallContext) {
    this.headers = req.headers;
    this.#req = req;
    this.#context = context;
  }

  get url(): URL {
    return urlOf(this.#req);
  }

  get webRequest(): Request {
    return (this.#webRequest ??= webRequestOf(this.#req));
  }

  get [CONTEXT](): CallContext {
    return this.#context;
  }
}

const BUILD_ON_FIRST_USE: ProxyHandler<{ requestInfo: RequestInfo }> = {
  get({ requestInfo }, name) {
    if (name === CONTEXT) return requestInfo[CONTEXT];
    const { webRequest } = requestInfo;
    const value: unknown = Reflect.get(webRequest, name);
    return typeof value === 'function' && name !== 'constructor' ? value.bind(webRequest) : value;
  },
  has: (_, name) => name in Request.prototype,
  ownKeys: () => [],
  getPrototypeOf: () => Request.prototype,
};

function urlOf(req: ExpressRequest): URL {
  const path = req.originalUrl.replace(/^(?:https?:\/\/[^/]*)?\/?/i, '/');
  const url = new URL(`${req.secure ? 'https' : 'http'}://localhost${path}`);
  // The setter ignores a Host header that is no host.
  url.host = req.headers.host ?? String(req.headers[':authority'] ?? '');
  return url;
}
