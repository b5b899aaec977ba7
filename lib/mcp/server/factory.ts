import type { Request } from 'express';
import type { Awaitable } from '../../awaitable.js';
import type { Caller } from '../../registry/caller.js';

/** Why a server was closed. */
export type McpCloseReason =
  /** No request came for `idleTtlMs`. */
  | 'idle'
  /** Its slot was needed. */
  | 'evicted'
  /** The session did not pair in time. */
  | 'expired'
  /** The client sent DELETE. */
  | 'deleted'
  /** The app called `registry.endSession`. */
  | 'ended'
  /** The session paired or unpaired, or a reusable server's lists changed. */
  | 'replaced'
  /** Its stateless request is over. */
  | 'finished'
  /** It could not be built, or its handshake failed. */
  | 'failed'
  /** It closed itself. */
  | 'closed'
  /** The app called `registry.close` or `registry.reset`. */
  | 'shutdown';

export interface McpServerContext {
  /** The request that needs the server. Later requests may carry other credentials. */
  req: Request;
  caller: Caller;
  /** Undefined for a stateless request. */
  sessionId: string | undefined;
  /** The session had a server before, and whatever that one held is lost. */
  resurrected: boolean;
  /** Adds a callback that runs once, after this server has closed. */
  onClose(this: void, callback: (reason: McpCloseReason) => unknown): void;
}

/** An `McpServer` or `Server` of either SDK. */
export interface ConnectableServer {
  connect(transport: never): unknown;
  close?(): unknown;
}

export type ServerFactory = (context: McpServerContext) => Awaitable<ConnectableServer>;
