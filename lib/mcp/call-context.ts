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
export const CONTEXT = Symbol('sessionward.callContext');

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

export function extraOf(
  { req, authInfo, caller }: Visit,
  context: CallContext = { caller, flood: undefined },
): Extra {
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
