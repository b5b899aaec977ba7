import type { IncomingMessage } from 'node:http';
import type { Message } from './messages.js';

export const SESSION_VERSIONS = [
  '2025-11-25',
  '2025-06-18',
  '2025-03-26',
  '2024-11-05',
  '2024-10-07',
];
export const STATELESS_VERSION = '2026-07-28';
/** Clients of earlier versions try to parse the empty event that makes a stream resumable. */
export const FIRST_PRIMED_VERSION = '2025-11-25';

/** The keys of `_meta` in which each stateless request says what a handshake once did. */
export const Envelope = {
  version: 'io.modelcontextprotocol/protocolVersion',
  capabilities: 'io.modelcontextprotocol/clientCapabilities',
  clientInfo: 'io.modelcontextprotocol/clientInfo',
  logLevel: 'io.modelcontextprotocol/logLevel',
} as const;

export function versionHeader({ headers }: IncomingMessage): string | undefined {
  return (headers['mcp-protocol-version'] as string | undefined) || undefined;
}

export function sessionHeader({ headers }: IncomingMessage): string | undefined {
  return (headers['mcp-session-id'] as string | undefined) || undefined;
}

/** Whether a request claims the stateless era. The SDK judges whether the claim is well made. */
export function isStateless(req: IncomingMessage, message?: Message): boolean {
  if (message && 'method' in message && message.params?._meta?.[Envelope.version] !== undefined) {
    return true;
  }
  return sessionHeader(req) === undefined && (versionHeader(req) ?? '') >= STATELESS_VERSION;
}
