import type { IncomingMessage } from 'node:http';

/**
 * Shows `onChunk` an unread body as it arrives, and takes nothing from the stream, so whoever
 * reads it later gets it whole. Resolves to true at the body's end, and to false if the client
 * goes first or `onChunk` returns false. If `withholdEnd` returns true, the stream never ends.
 */
export function tapBody(
  req: IncomingMessage,
  onChunk: (chunk: Buffer) => boolean,
  withholdEnd?: () => boolean,
): Promise<boolean> {
  // `read` and `unshift` would mark the stream as disturbed, and `fetch` refuses such a body.
  const { readableBuffer } = req as unknown as { readableBuffer: Iterable<Buffer | string> };
  for (const chunk of readableBuffer) {
    const bytes = typeof chunk === 'string' ? Buffer.from(chunk, req.readableEncoding!) : chunk;
    if (!onChunk(bytes)) return Promise.resolve(false);
  }
  if (req.complete || req.destroyed) return Promise.resolve(req.complete);

  return new Promise((resolve) => {
    const push = req.push.bind(req);
    let tapping = true;
    const stop = (complete: boolean) => {
      tapping = false;
      resolve(complete);
    };
    req.once('close', () => stop(false));
    req.push = (chunk: Buffer | null, encoding) => {
      if (tapping && (chunk === null || !onChunk(chunk))) stop(chunk === null);
      if (chunk === null && withholdEnd?.()) return false;
      return push(chunk, encoding);
    };
  });
}

/** Lets the rest of a body that nobody reads go by, as Node does after the response. */
export function drainUnread(req: IncomingMessage): void {
  if (req.readableFlowing === null) req.resume();
}
