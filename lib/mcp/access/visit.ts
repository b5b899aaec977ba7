import type { Request, Response } from 'express';
import type { Caller } from '../../registry/caller.js';
import type { McpSettings } from '../options.js';
import { sessionHeader } from '../protocol/versions.js';

/** What both SDKs hand to handlers, and what their `requireBearerAuth` puts at `req.auth`. */
export interface AuthInfo {
  token: string;
  clientId: string;
  scopes: string[];
  resource?: URL;
  resourceMetadataUrl?: string;
  extra?: Record<string, unknown>;
}

/** One HTTP request, and who is behind it. */
export interface Visit {
  req: Request;
  res: Response;
  /** The path that the router is serving, with its parameters filled in. */
  mount: string;
  caller: Caller;
  authInfo: AuthInfo | undefined;
  /** It was let in with no token, and only so that it can pair. */
  mustPair: boolean;
}

export function reportRefusal({ core }: McpSettings, { caller, req }: Visit, code: string): void {
  const mcpSession = sessionHeader(req);
  core.decisions.report(
    { part: 'mcp', action: 'refuse', code: code as never, mcpSession },
    caller,
    req,
  );
}

/** Names everything that a reusable server may depend on. Nothing is shared across two names. */
export function audienceOf({ caller, mount, authInfo, mustPair }: Visit): string {
  return JSON.stringify([caller.owner, mount, authInfo?.scopes, mustPair]);
}
