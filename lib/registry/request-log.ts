import type { IncomingMessage } from 'node:http';

export type LogLevel = 'debug' | 'info' | 'warn' | 'error';

export type RequestLog = Record<LogLevel, (details: object, message: string) => void>;

/** The logger that pino-http puts on each request, where it is mounted. */
export function logOf(req: IncomingMessage | undefined): RequestLog | undefined {
  const log = (req as { log?: Partial<RequestLog> & { child?: unknown } } | undefined)?.log;
  return typeof log?.child === 'function' && log.warn ? (log as RequestLog) : undefined;
}
