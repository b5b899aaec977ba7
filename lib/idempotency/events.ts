import type { IncomingMessage } from 'node:http';
import type { Caller } from '../registry/caller.js';
import type { Core } from '../registry/core.js';
import type { Refusal } from './refusals.js';

export function reportReplay(
  core: Core,
  source: 'stored' | 'live',
  caller: Caller,
  req?: IncomingMessage,
): void {
  const code = source === 'stored' ? 'idempotency_replayed' : 'idempotency_followed';
  core.decisions.report({ part: 'idempotency', action: 'replay', code }, caller, req);
}

export function reportRefusal(
  core: Core,
  { code, detail }: Refusal,
  caller: Caller,
  req?: IncomingMessage,
): void {
  // These two are for the app's author to fix, who may not see the client's error.
  if (code === 'idempotency_key_hidden' || code === 'idempotency_body_consumed') {
    core.warnings.warn(code, detail, req);
  }
  core.decisions.report(
    { part: 'idempotency', action: 'refuse', code: code as never },
    caller,
    req,
  );
}
