import type { Request, Response } from 'express';

export const SESSION_METHODS = 'GET, POST, DELETE';

/** Lets a page whose origin has been allowed read the answer. */
export function allowBrowser(req: Request, res: Response): void {
  const { origin } = req.headers;
  if (origin === undefined) return;
  res.vary('Origin');
  res.setHeader('Access-Control-Allow-Origin', origin);
  res.append('Access-Control-Expose-Headers', 'Mcp-Session-Id, WWW-Authenticate, Retry-After');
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
