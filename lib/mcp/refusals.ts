import type { ServerResponse } from 'node:http';
import type { RefusalCode } from '../codes.js';
import { sendJson, setRefusalHeaders } from '../http/respond.js';
import { Refusal } from '../refusal.js';
import { type RequestId, RpcCode, SESSION_VERSIONS } from './protocol.js';

const RETRY_MS = 5000;

const RPC_CODES: Partial<Record<RefusalCode, number>> = {
  malformed_body: RpcCode.parseError,
  invalid_message: RpcCode.invalidRequest,
  unsupported_version: RpcCode.unsupportedVersion,
  session_not_found: RpcCode.sessionNotFound,
  server_failed: RpcCode.internalError,
};

/** Answers with the refusal's HTTP status and a JSON-RPC error. */
export function sendRefusal(res: ServerResponse, refusal: Refusal, id: RequestId | null): void {
  const { status, code, detail, data } = refusal;
  const rpcCode = RPC_CODES[code] ?? RpcCode.serverError;
  const error = { code: rpcCode, message: detail, data: { code, ...data } };
  setRefusalHeaders(res, refusal);
  sendJson(res, status, JSON.stringify({ jsonrpc: '2.0', id, error }));
}

export function unavailable(code: RefusalCode, detail: string): Refusal {
  return new Refusal(code, detail, { retryAfterMs: RETRY_MS });
}

/** Also what makes a client that tried the stateless era fall back to a session. */
export function unsupportedVersion(requested = 'unknown'): Refusal {
  const detail = `Unsupported protocol version. Send initialize with one of ${SESSION_VERSIONS.join(', ')}.`;
  const data = { supported: SESSION_VERSIONS, requested: requested.slice(0, 64) };
  return new Refusal('unsupported_version', detail, { data });
}

export function methodNotAllowed(allowed: string): Refusal {
  return new Refusal('method_not_allowed', `Use ${allowed}.`, { headers: { Allow: allowed } });
}

export interface ScopeChallenge {
  scopes: readonly string[];
  errorDescription?: string;
}

/** The 403 of RFC 6750 §3.1, from which a client learns the scopes to ask for. */
export function insufficientScope(
  { scopes, errorDescription = 'Insufficient scope' }: ScopeChallenge,
  auth: { resource?: URL; resourceMetadataUrl?: string } | undefined,
): Refusal {
  const attributes = {
    error: 'insufficient_scope',
    error_description: errorDescription,
    scope: scopes.join(' '),
    resource_metadata: auth?.resourceMetadataUrl ?? metadataUrlOf(auth?.resource),
  } as const;
  const header = Object.entries(attributes)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}="${value!.replace(/[^ -~]|["\\]/g, '')}"`);
  return new Refusal(attributes.error, `${errorDescription}: needs ${attributes.scope}.`, {
    headers: { 'WWW-Authenticate': `Bearer ${header.join(', ')}` },
  });
}

/** RFC 9728 §3.1. */
function metadataUrlOf(resource: URL | undefined): string | undefined {
  if (!resource?.protocol?.startsWith('http')) return undefined;
  const path = resource.pathname.replace(/\/$/, '');
  return `${resource.origin}/.well-known/oauth-protected-resource${path}`;
}

export const NOT_ACCEPTABLE = new Refusal(
  'not_acceptable',
  'Send "Accept: application/json, text/event-stream".',
);

export const SESSION_NOT_FOUND = new Refusal(
  'session_not_found',
  'Session not found. Send initialize to start a new one.',
);

export const SESSION_CHANGED = unavailable(
  'session_changed',
  "The session's server was replaced while this request waited. Send it again.",
);

export const SERVER_FAILED = new Refusal(
  'server_failed',
  "The MCP server failed. The server's log has the cause.",
);

export const SHUTTING_DOWN = unavailable('shutting_down', 'The server is shutting down.');
