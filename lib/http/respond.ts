import { type ServerResponse, STATUS_CODES } from 'node:http';
import { Socket } from 'node:net';
import type { Refusal } from '../refusal.js';

/** Answers with an RFC 9457 body. Stripe's SDK takes one with no `error` member for success. */
export function sendProblem(res: ServerResponse, refusal: Refusal): void {
  const { status, code, detail } = refusal;
  const title = STATUS_CODES[status];
  const error = { code, message: detail };
  const body = { type: 'about:blank', title, status, code, detail, error };
  setRefusalHeaders(res, refusal);
  sendJson(res, status, JSON.stringify(body), 'application/problem+json');
}

export function setRefusalHeaders(res: ServerResponse, { retryAfterMs, headers }: Refusal): void {
  if (retryAfterMs !== undefined) res.setHeader('Retry-After', wholeSeconds(retryAfterMs));
  for (const name in headers) res.setHeader(name, headers[name]!);
}

/** Ends a response with JSON text. Skips `res.json`, whose ETag no POST has a use for. */
export function sendJson(
  res: ServerResponse,
  status: number,
  json: string,
  contentType = 'application/json',
): void {
  res.statusCode = status;
  res.setHeader('Content-Type', contentType);
  res.end(json);
}

/** `server.close()` ends only the connections that are idle at that moment, and waits for the rest. */
export function closeConnectionAfter(res: ServerResponse): void {
  const { socket, httpVersionMajor } = res.req;
  if (httpVersionMajor !== 1 || !(socket instanceof Socket)) return;
  res.shouldKeepAlive = false;
  // Its head may have promised to keep the connection already.
  res.once('finish', () => socket.destroySoon());
}

/** Rounded up, so that a client that waits this long is never early. */
export function wholeSeconds(ms: number): number {
  return Math.max(1, Math.ceil(ms / 1000));
}
