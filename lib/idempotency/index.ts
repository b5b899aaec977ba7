export { type IdempotencyGuard, idempotencyKey } from './idempotency-key.js';
export { readIdempotencyKey } from './key.js';
export type { IdempotencyKeyOptions } from './options.js';
export type { RunResult } from './run.js';
