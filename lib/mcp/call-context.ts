import type { Request as ExpressRequest } from 'express';
import type { FloodDecision } from '../registry/budget.js';
import type { Caller } from '../registry/caller.js';
import type { AuthInfo, Visit } from './visit.js';

export interface CallContext {
  /** Who made this call, with the harness session and subagent where they are known. */
  caller: Caller;
  /** What the router's `flood` guard decided. Only a `tools/call` has a decision. */
  flood: FloodDecision | undefined;
}

/** Where the context rides, on the object that each SDK passes from transport to handler. */
const CONTEXT = Symbol('sessionward.callContext');

interface Carrier {
  readonly [CONTEXT]: CallContext;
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

/** `abort` is for a request that its client cancels by dropping the connection. */
export function extraOf(
  { req, authInfo, caller }: Visit,
  context: CallContext = { caller, flood: undefined },
  abort?: AbortController,
): Extra {
  const requestInfo = new RequestInfo(req, context, abort);
  // Building a Request costs more than the rest of a call, and few handlers look at it.
  const request = new Proxy({ requestInfo }, BUILD_ON_FIRST_USE) as unknown as Request;
  return { authInfo, requestInfo, request };
}

class RequestInfo implements Carrier {
  readonly headers: ExpressRequest['headers'];
  readonly #req: ExpressRequest;
  readonly #context: CallContext;
  readonly #abort: AbortController | undefined;
  #webHeaders: Headers | undefined;
  #webRequest: Request | undefined;

  constructor(req: ExpressRequest, context: CallContext, abort: AbortController | undefined) {
    this.headers = req.headers;
    this.#req = req;
    this.#context = context;
    this.#abort = abort;
  }

  get url(): URL {
    return urlOf(this.#req);
  }

  get [CONTEXT](): CallContext {
    return this.#context;
  }

  /** A member of the web Request, which has no body. Those that the SDK reads need no Request. */
  webMember(name: string | symbol): unknown {
    const { method } = this.#req;
    if (name === CONTEXT) return this.#context;
    if (name === 'method') return method;
    if (name === 'signal' && this.#abort) return this.#abort.signal;
    const headers = (this.#webHeaders ??= webHeadersOf(this.#req));
    if (name === 'headers') return headers;
    const signal = this.#abort?.signal;
    const request = (this.#webRequest ??= new Request(this.url, { method, headers, signal }));
    const value: unknown = Reflect.get(request, name);
    return typeof value === 'function' && name !== 'constructor' ? value.bind(request) : value;
  }
}

const BUILD_ON_FIRST_USE: ProxyHandler<{ requestInfo: RequestInfo }> = {
  get: ({ requestInfo }, name) => requestInfo.webMember(name),
  has: (_, name) => name in Request.prototype,
  ownKeys: () => [],
  getPrototypeOf: () => Request.prototype,
};

function webHeadersOf(req: ExpressRequest): Headers {
  const headers = new Headers();
  for (const [name, value] of Object.entries(req.headers)) {
    // HTTP/2's pseudo-headers are not valid names.
    if (value !== undefined && !name.startsWith(':')) headers.append(name, String(value));
  }
  return headers;
}

function urlOf(req: ExpressRequest): URL {
  const path = req.originalUrl.replace(/^(?:https?:\/\/[^/]*)?\/?/i, '/');
  const url = new URL(`${req.secure ? 'https' : 'http'}://localhost${path}`);
  // The setter ignores a Host header that is no host.
  url.host = req.headers.host ?? String(req.headers[':authority'] ?? '');
  return url;
}
