import type { Code } from '../codes.js';

/** A store has no request to log to, so it reports through the process. */
export function warn(code: Code, message: string): void {
  process.emitWarning(message, { type: 'SessionwardWarning', code });
}
