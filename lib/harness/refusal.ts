import type { Request, Response } from 'express';
import { sendProblem } from '../http/respond.js';
import { Refusal as Refused } from '../refusal.js';
import type { Core } from '../registry/core.js';
import { StoreUnavailableError } from '../store/contract.js';

const STATUSES = {
  malformed_event: 400,
  invalid_token: 401,
  event_too_large: 413,
  matcher_failed: 500,
  check_failed: 500,
  verify_token_failed: 503,
  store_unavailable: 503,
};

/** A fault that keeps an event from being judged. Its message is fit for the model to read. */
export class Refusal extends Error {
  constructor(
    readonly code: keyof typeof STATUSES,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** Answers a request on which no tool waits. */
export function refuse(core: Core, error: unknown, req: Request, res: Response) {
  const { code, message: detail } = refusalOf(core, error, req);
  if (res.headersSent) return;
  if (code === 'invalid_token') res.setHeader('WWW-Authenticate', 'Bearer');
  sendProblem(res, new Refused(code, detail));
}

/** The app's own error goes to its log, and never to the model. */
export function refusalOf(core: Core, error: unknown, req: Request): Refusal {
  if (error instanceof StoreUnavailableError) {
    return new Refusal('store_unavailable', "The server's store is unavailable.");
  }
  const refusal =
    error instanceof Refusal
      ? error
      : new Refusal('check_failed', 'The server failed; its log has the cause.', { cause: error });
  if (STATUSES[refusal.code] >= 500) {
    const cause = (refusal.cause as Partial<Error> | null | undefined)?.message ?? '';
    core.warnings.warn(
      refusal.code,
      `A hook event was refused. ${refusal.message} ${cause}`.trim(),
      req,
    );
  }
  return refusal;
}
