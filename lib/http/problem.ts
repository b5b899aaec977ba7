import { type ServerResponse, STATUS_CODES } from 'node:http';
import { sendJson } from './json.js';

export interface Problem {
  status: number;
  /** Stable, and listed in `docs/`. */
  code: string;
  /** What happened, and what would work. */
  detail: string;
  retryAfterMs?: number | undefined;
}

/** Answers with an RFC 9457 body. Stripe's SDK takes one with no `error` member for success. */
export function sendProblem(res: ServerResponse, problem: Problem): void {
  const { status, code, detail, retryAfterMs } = problem;
  if (retryAfterMs !== undefined) setRetryAfter(res, retryAfterMs);
  const title = STATUS_CODES[status];
  const body = {
    type: 'about:blank',
    title,
    status,
    code,
    detail,
    error: { code, message: detail },
  };
  sendJson(res, status, JSON.stringify(body), 'application/problem+json');
}

export function setRetryAfter(res: ServerResponse, retryAfterMs: number): void {
  res.setHeader('Retry-After', wholeSeconds(retryAfterMs));
}

/** Rounded up, so that a client that waits this long is never early. */
export function wholeSeconds(ms: number): number {
  return Math.max(1, Math.ceil(ms / 1000));
}
