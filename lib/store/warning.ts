/** A store has no request to log to, so it reports through the process. */
export function warn(code: string, message: string): void {
  process.emitWarning(message, { type: 'SessionwardWarning', code });
}
