import type { ServerResponse } from 'node:http';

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
