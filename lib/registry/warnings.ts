import type { IncomingMessage } from 'node:http';
import { warn as warnProcess } from '../store/warning.js';
import { logOf } from './request-log.js';

/** Reports a misuse, once for each code. Each part's page in `docs/` lists its codes. */
export type Warn = (code: string, message: string, req?: IncomingMessage) => void;

export function createWarn(): Warn {
  const reported = new Set<string>();
  return (code, message, req) => {
    if (reported.has(code)) return;
    reported.add(code);
    const log = logOf(req);
    if (log) log.warn({ code }, `sessionward: ${message}`);
    else warnProcess(code, message);
  };
}
