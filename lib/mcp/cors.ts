import type { Request, Response } from 'express';
import type { McpSettings } from './options.js';
import { SESSION_METHODS } from './protocol.js';

const EXPOSED = 'Mcp-Session-Id, WWW-Authenticate, Retry-After';
const PROXY_HEADERS = ['forwarded', 'x-forwarded-for', 'x-forwarded-host', 'x-real-ip'];

/** Lets a page whose origin is allowed read the answer. False for any other page. */
export function allowBrowser(settings: McpSettings, req: Request, res: Response): boolean {
  const { origin } = req.headers;
  if (origin === undefined) return true;
  if (!settings.allowsOrigin(req)) return false;
  res.vary('Origin');
  res.setHeader('Access-Control-Allow-Origin', origin);
  if (!res.get('Access-Control-Expose-Headers')?.includes(EXPOSED)) {
    res.append('Access-Control-Expose-Headers', EXPOSED);
  }
  // By default any local page may call. It must not get the user's cookies for a remote server.
  if (settings.namesOrigins || isLocal(settings, req)) {
    res.setHeader('Access-Control-Allow-Credentials', 'true');
  }
  return true;
}

/** A proxy may put its upstream's loopback address in `Host`, as nginx does by default. */
function isLocal({ allowsOrigin }: McpSettings, req: Request): boolean {
  const proxied = PROXY_HEADERS.some((name) => name in req.headers);
  return !proxied && allowsOrigin(req, `http://${req.headers.host}`);
}

export function answerPreflight(req: Request, res: Response): void {
  // Each tool may name its own Mcp-Param-* headers, so no fixed list would do.
  const requested = req.headers['access-control-request-headers'];
  if (requested) res.setHeader('Access-Control-Allow-Headers', requested);
  res.vary('Access-Control-Request-Headers');
  res.setHeader('Access-Control-Allow-Methods', SESSION_METHODS);
  res.setHeader('Access-Control-Max-Age', 600);
  res.status(204).end();
}
