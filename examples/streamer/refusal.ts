import { STATUS_CODES } from 'node:http';
import type { ErrorRequestHandler } from 'express';
import { z } from 'zod';

const TOO_LARGE = 'That is too large. A prompt may be 256 kB.';

/** Thrown to refuse a request. The caller reads the message. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    readonly retryAfterMs?: number,
  ) {
    super(message);
  }
}

/** Answers every error with a problem body, as the guards do. */
export const sendRefusal: ErrorRequestHandler = (error: Error, req, res, next) => {
  if (res.headersSent) return next(error);
  const { status, code, message, retryAfterMs } = refusalFor(error);
  if (status === 500) req.log.error({ err: error }, 'request failed');
  if (status === 401) res.set('WWW-Authenticate', 'Bearer');
  if (retryAfterMs) res.set('Retry-After', String(Math.ceil(retryAfterMs / 1000)));
  res
    .status(status)
    .type('application/problem+json')
    .json({ title: STATUS_CODES[status], status, code, detail: message, error: { code, message } });
};

function refusalFor(error: Error & { status?: number }): Refusal {
  if (error instanceof Refusal) return error;
  if (error instanceof z.ZodError) {
    const faults = error.issues.map(({ path, message }) =>
      path.length > 0 ? `The field "${path.join('.')}" is wrong. ${message}.` : `${message}.`,
    );
    return new Refusal(400, 'invalid_body', faults.join(' '));
  }
  // Express and its body parser put a status on the errors that are the caller's.
  const { status = 500, message } = error;
  if (status === 413) return new Refusal(413, 'invalid_request', TOO_LARGE);
  if (status < 500) return new Refusal(status, 'invalid_request', message);
  return new Refusal(500, 'internal_error', 'The server failed. Its log has the cause.');
}
