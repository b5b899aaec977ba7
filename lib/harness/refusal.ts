export type RefusalCode =
  | 'malformed_event'
  | 'event_too_large'
  | 'invalid_token'
  | 'verify_token_failed'
  | 'store_unavailable'
  | 'matcher_failed'
  | 'check_failed';

/** A fault that keeps an event from being judged. Its message is fit for the model to read. */
export class Refusal extends Error {
  constructor(
    readonly code: RefusalCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}
