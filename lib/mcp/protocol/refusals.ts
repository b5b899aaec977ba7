import type { ServerResponse } from 'node:http';
import { sendJson, wholeSeconds } from '../../http/respond.js';
import { FOREIGN_ORIGIN } from '../../http/origin.js';
import { type RequestId, RpcCode } from './messages.js';
import { SESSION_VERSIONS } from './versions.js';

const RETRY_MS = 5000;

interface RefusalDetails {
  rpcCode?: number;
  data?: object;
  retryAfterMs?: number;
  headers?: Record<string, string>;
}

/** An HTTP status with a JSON-RPC error. `code` is stable, and listed in the docs. */
export class Refusal {
  constructor(
    readonly status: number,
    readonly code: string,
    readonly message: string,
    readonly details: RefusalDetails = {},
  ) {}

  send(res: ServerResponse, id: RequestId | null): void {
    const { rpcCode = RpcCode.serverError, data, retryAfterMs, headers = {} } = this.details;
    if (retryAfterMs !== undefined) res.setHeader('Retry-After', wholeSeconds(retryAfterMs));
    for (const [name, value] of Object.entries(headers)) res.setHeader(name, value);
    const error = { code: rpcCode, message: this.message, data: { code: this.code, ...data } };
    sendJson(res, this.status, JSON.stringify({ jsonrpc: '2.0', id, error }));
  }
}

export function unavailable(code: string, message: string): Refusal {
  return new Refusal(503, code, message, { retryAfterMs: RETRY_MS });
}

export function invalidMessage(problem: string): Refusal {
  const message = `Not a valid MCP message: ${problem}.`;
  return new Refusal(400, 'invalid_message', message, { rpcCode: RpcCode.invalidRequest });
}

export function unreadableBody(outcome: 'too-large' | 'malformed', detail: string): Refusal {
  return outcome === 'too-large'
    ? new Refusal(413, 'body_too_large', `${detail} The server can raise maxBodyBytes.`)
    : new Refusal(400, 'malformed_body', detail, { rpcCode: RpcCode.parseError });
}

/** Also what makes a client that tried the stateless era fall back to a session. */
export function unsupportedVersion(requested: unknown): Refusal {
  const message = `Unsupported protocol version. Send initialize with one of ${SESSION_VERSIONS.join(', ')}.`;
  const data = {
    supported: SESSION_VERSIONS,
    requested: typeof requested === 'string' ? requested.slice(0, 64) : 'unknown',
  };
  const rpcCode = RpcCode.unsupportedVersion;
  return new Refusal(400, 'unsupported_version', message, { rpcCode, data });
}

export function methodNotAllowed(allowed: string): Refusal {
  const headers = { Allow: allowed };
  return new Refusal(405, 'method_not_allowed', `Use ${allowed}.`, { headers });
}

export const ORIGIN_NOT_ALLOWED = new Refusal(403, FOREIGN_ORIGIN.code, FOREIGN_ORIGIN.detail);

export const NOT_ACCEPTABLE = new Refusal(
  406,
  'not_acceptable',
  'Send "Accept: application/json, text/event-stream".',
);

export const SESSION_REQUIRED = new Refusal(
  400,
  'session_required',
  'Send initialize first, then the Mcp-Session-Id header that it returns.',
);

export const SESSION_NOT_FOUND = new Refusal(
  404,
  'session_not_found',
  'Session not found. Send initialize to start a new one.',
  { rpcCode: RpcCode.sessionNotFound },
);

export const SERVER_FAILED = new Refusal(
  500,
  'server_failed',
  "The MCP server failed. The server's log has the cause.",
  { rpcCode: RpcCode.internalError },
);

export const STORE_UNAVAILABLE = unavailable(
  'store_unavailable',
  'The session store did not answer. Try again shortly.',
);

export const SHUTTING_DOWN = unavailable('shutting_down', 'The server is shutting down.');
