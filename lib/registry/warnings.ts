import type { IncomingMessage } from 'node:http';
import type { Code } from '../codes.js';
import { warn as warnProcess } from '../store/warning.js';

export type LogLevel = 'debug' | 'info' | 'warn' | 'error';

type RequestLog = Record<LogLevel, (details: object, message: string) => void>;

/** Tells the app's author of a mistake: in the request's log, or else as a process warning. */
export class Warnings {
  readonly #reported = new Set<string>();

  reported(code: Code): boolean {
    return this.#reported.has(code);
  }

  /** Once for each code and subject. Whoever gives subjects must bound them. */
  warn(code: Code, message: string, req?: IncomingMessage, subject = ''): void {
    if (this.#reported.has(code + subject)) return;
    this.#reported.add(code + subject);
    const log = logOf(req);
    if (log) log.warn({ code }, `sessionward: ${message}`);
    else warnProcess(code, message);
  }

  /** A throw from the app's code. The request's log hears of each, and the process of the first. */
  fault(code: Code, what: string, error: unknown, req?: IncomingMessage): void {
    const log = logOf(req);
    if (log) log.error({ code, err: error }, `sessionward: ${what}`);
    else this.warn(code, `${what}: ${(error as Error | undefined)?.stack ?? String(error)}`);
  }
}

/** The logger that pino-http puts on each request, where it is mounted. */
export function logOf(req: IncomingMessage | undefined): RequestLog | undefined {
  const log = (req as { log?: Partial<RequestLog> & { child?: unknown } } | undefined)?.log;
  return typeof log?.child === 'function' && log.warn ? (log as RequestLog) : undefined;
}
