import type { IncomingMessage, ServerResponse } from 'node:http';
import { codingNamed } from '../content-codings.js';
import { drainUnread, tapBody } from './tap.js';

/** How much of an unparsed body we wait for before the app's own parser starts. */
export const PEEK_BYTES = 2 ** 20;

/**
 * An unread body, decompressed, which stays in the stream for the app. Undefined if it is too large
 * or cannot be decoded.
 */
export async function peek(req: IncomingMessage, res: ServerResponse): Promise<Buffer | undefined> {
  const chunks: Buffer[] = [];
  let length = 0;
  const arrived = tapBody(req, (chunk) => {
    chunks.push(chunk);
    return (length += chunk.length) < PEEK_BYTES;
  });
  if (!req.complete && length < PEEK_BYTES) {
    // Asking for more than there is takes nothing, and lets the stream buffer that much.
    req.read(PEEK_BYTES);
    res.once('finish', () => drainUnread(req));
  }
  const whole = await arrived;
  // The tap outlives this call, and must not keep the chunks.
  const taken = chunks.splice(0);
  return whole ? decoded(Buffer.concat(taken), req.headers['content-encoding']) : undefined;
}

function decoded(bytes: Buffer, coding: string | undefined): Buffer | undefined {
  if (!coding || coding.toLowerCase() === 'identity') return bytes;
  try {
    return codingNamed(coding)?.decode(bytes, { maxOutputLength: PEEK_BYTES });
  } catch {
    return undefined;
  }
}
