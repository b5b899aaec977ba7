import { MAX_DEPTH } from './fingerprint.js';

interface Reason {
  status: number;
  detail: string;
  retryAfterMs?: number;
}

const RETRY_AFTER_MS = 1000;

const REASONS = {
  idempotency_key_missing: {
    status: 400,
    detail: 'This write needs an idempotency key.',
  },
  idempotency_key_invalid: {
    status: 400,
    detail: 'An idempotency key is one string of 1 to 255 printable characters.',
  },
  idempotency_key_ambiguous: {
    status: 400,
    detail: 'The request carries two different idempotency keys. Send one.',
  },
  idempotency_key_hidden: {
    status: 400,
    detail:
      'The idempotency key is in a body that is not parsed yet. Send the key in the header, ' +
      'or mount idempotencyKey() after the body parser.',
  },
  idempotency_body_too_deep: {
    status: 400,
    detail: `The body is nested more than ${MAX_DEPTH} levels deep.`,
  },
  idempotency_in_progress: {
    status: 409,
    detail: 'A request with this idempotency key is still running. Retry with the same key.',
    retryAfterMs: RETRY_AFTER_MS,
  },
  idempotency_not_replayable: {
    status: 409,
    detail:
      'A request with this idempotency key was accepted, but its answer cannot be replayed: it ' +
      'broke off, or was too large to keep (see maxResponseBytes). Do not retry.',
  },
  idempotency_key_reused: {
    status: 422,
    detail: 'This idempotency key was used with another query or body. Use a new key.',
  },
  idempotency_too_many_running: {
    status: 429,
    detail: 'Too many of your keyed writes are still running. This one did not run.',
    retryAfterMs: RETRY_AFTER_MS,
  },
  idempotency_body_consumed: {
    status: 500,
    detail:
      'Earlier middleware read the body and left nothing to compare a retry with. ' +
      'Mount idempotencyKey() before it.',
  },
  idempotency_store_full: {
    status: 503,
    detail: 'Running writes fill the store (see maxIdempotencyBytes). This one did not run.',
    retryAfterMs: RETRY_AFTER_MS,
  },
  store_unavailable: {
    status: 503,
    detail: 'The idempotency store is unavailable. The write did not run; retry with the same key.',
    retryAfterMs: RETRY_AFTER_MS,
  },
} satisfies Record<string, Reason>;

export type RefusalCode = keyof typeof REASONS;

/** Only a refusal with `retryAfterMs` is worth a retry. */
export interface Refusal extends Reason {
  outcome: 'refused';
  code: RefusalCode;
}

export function refusal(code: RefusalCode): Refusal {
  return { outcome: 'refused', code, ...REASONS[code] };
}
