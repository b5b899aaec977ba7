import express, { type Request, type Response } from 'express';
import { Refusal } from '../refusal.js';

export interface JsonBody {
  value: unknown;
  /** Earlier middleware read the body, so the app's own limit applied. */
  parsedByApp: boolean;
}

/** `owner` is whose budget the request is. Never rejects. */
export type JsonBodyReader = (
  req: Request,
  res: Response,
  owner: string,
) => Promise<JsonBody | Refusal<'malformed_body' | 'body_too_large' | 'too_many_bodies'>>;

/** Reads a JSON body of any content type, charset and encoding, parsed already or not. */
export function jsonBodyReader(maxBytes: number): JsonBodyReader {
  const readText = express.text({ type: () => true, limit: maxBytes });

  return async (req, res) => {
    if (req.readableEnded) return parse(req, true);
    const error = await new Promise((resolve) => readText(req, res, resolve));
    if (!error) return parse(req, false);
    const { status, message } = error as { status?: number; message: string };
    return status === 413
      ? new Refusal('body_too_large', `The body is larger than ${maxBytes} bytes.`)
      : new Refusal('malformed_body', `The body could not be read: ${message}.`);
  };
}

function parse(req: Request, parsedByApp: boolean): JsonBody | Refusal<'malformed_body'> {
  const body: unknown = Buffer.isBuffer(req.body) ? new TextDecoder().decode(req.body) : req.body;
  if (parsedByApp && typeof body === 'object') return { value: body, parsedByApp };
  if (typeof body !== 'string' || body === '') {
    return new Refusal('malformed_body', 'The body is empty.');
  }
  try {
    const value: unknown = JSON.parse(body);
    if (!parsedByApp) req.body = value;
    return { value, parsedByApp };
  } catch {
    // The parser's own message quotes the body.
    return new Refusal('malformed_body', 'The body is not valid JSON.');
  }
}
