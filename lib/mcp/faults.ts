import type { IncomingMessage } from 'node:http';
import type { Core } from '../registry/core.js';
import { logOf } from '../registry/request-log.js';

/** Reports a throw from the app's code: each time to the request's log, else as one warning. */
export function reportFault(
  core: Core,
  code: string,
  what: string,
  error: unknown,
  req?: IncomingMessage,
): void {
  const log = logOf(req);
  if (log) log.error({ code, err: error }, `sessionward: ${what}`);
  else core.warn(code, `${what}: ${(error as Error | undefined)?.stack ?? String(error)}`);
}
