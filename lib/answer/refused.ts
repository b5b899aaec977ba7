import type { RefusalCode } from '../codes.js';
import type { Refusal } from '../refusal.js';

/** What `idempotencyKey().run` and `turnGuard().run` resolve to when they refuse. */
export interface Refused {
  outcome: 'refused';
  code: RefusalCode;
  status: number;
  detail: string;
  /** Only a refusal that has this is worth a retry. */
  retryAfterMs?: number;
}

export function refused({ code, status, detail, retryAfterMs }: Refusal): Refused {
  return { outcome: 'refused', code, status, detail, ...(retryAfterMs && { retryAfterMs }) };
}
