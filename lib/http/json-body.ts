import express, { type Request, type Response } from 'express';

export type JsonBody =
  /** `parsedByApp`: earlier middleware read the body, so the app's own limit applied. */
  | { outcome: 'read'; value: unknown; parsedByApp: boolean }
  | { outcome: 'too-large' | 'malformed'; detail: string };

export type JsonBodyReader = (req: Request, res: Response, done: (body: JsonBody) => void) => void;

/** Reads a JSON body of any content type, charset and encoding, parsed already or not. */
export function jsonBodyReader(maxBytes: number): JsonBodyReader {
  const readText = express.text({ type: () => true, limit: maxBytes });

  return (req, res, done) => {
    if (req.readableEnded) return done(parse(req, true));
    readText(req, res, (error?: unknown) => {
      if (!error) return done(parse(req, false));
      const { status, message } = error as { status?: number; message: string };
      done(
        status === 413
          ? { outcome: 'too-large', detail: `The body is larger than ${maxBytes} bytes.` }
          : { outcome: 'malformed', detail: `The body could not be read: ${message}.` },
      );
    });
  };
}

function parse(req: Request, parsedByApp: boolean): JsonBody {
  const body: unknown = Buffer.isBuffer(req.body) ? new TextDecoder().decode(req.body) : req.body;
  if (parsedByApp && typeof body === 'object') return { outcome: 'read', value: body, parsedByApp };
  if (typeof body !== 'string' || body === '') {
    return { outcome: 'malformed', detail: 'The body is empty.' };
  }
  try {
    const value: unknown = JSON.parse(body);
    if (!parsedByApp) req.body = value;
    return { outcome: 'read', value, parsedByApp };
  } catch {
    // The parser's own message quotes the body.
    return { outcome: 'malformed', detail: 'The body is not valid JSON.' };
  }
}
