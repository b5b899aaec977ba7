import type { RefusalCode } from '../codes.js';
import type { Refusal } from '../refusal.js';

/** A refusal as `run` gives it, where there is no response to send it in. */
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
