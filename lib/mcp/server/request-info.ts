import type { Request as ExpressRequest } from 'express';
import type { AuthInfo, Visit } from '../access/visit.js';
import { type CallContext, carryContext } from '../call-context.js';
import type { ConnectableServer } from './factory.js';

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

export function isV2(server: ConnectableServer): boolean {
  const { server: inner = server } = server as { server?: object };
  return 'getNegotiatedProtocolVersion' in inner;
}

export function extraOf({ req, authInfo }: Visit, context: CallContext, v2: boolean): Extra {
  return v2
    ? { authInfo, request: carryContext(lazyWebRequest(req), context) }
    : { authInfo, requestInfo: carryContext(new RequestInfo(req), context) };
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

class RequestInfo {
  readonly headers: ExpressRequest['headers'];
  readonly #req: ExpressRequest;

  constructor(req: ExpressRequest) {
    this.headers = req.headers;
    this.#req = req;
  }

  get url(): URL {
    return urlOf(this.#req);
  }
}

interface Deferred {
  req: ExpressRequest;
  request: Request | undefined;
}

const ON_FIRST_USE: ProxyHandler<Deferred> = {
  get(deferred, name) {
    const request = (deferred.request ??= webRequestOf(deferred.req));
    const value: unknown = Reflect.get(request, name);
    return typeof value === 'function' && name !== 'constructor' ? value.bind(request) : value;
  },
  has: (_, name) => name in Request.prototype,
  ownKeys: () => [],
  getPrototypeOf: () => Request.prototype,
};

/** Building a Request costs more than the rest of a call, and few handlers look at it. */
function lazyWebRequest(req: ExpressRequest): Request {
  return new Proxy({ req, request: undefined }, ON_FIRST_USE) as unknown as Request;
}

function urlOf(req: ExpressRequest): URL {
  const path = req.originalUrl.replace(/^(?:https?:\/\/[^/]*)?\/?/i, '/');
  const url = new URL(`${req.secure ? 'https' : 'http'}://localhost${path}`);
  // The setter ignores a Host header that is no host.
  url.host = req.headers.host ?? '';
  return url;
}
