import { pipeline, type Writable } from 'node:stream';
import type { Response } from 'express';
import { Pump } from '../stream/pump.js';
import type { Answer } from './claims.js';
import { codingNamed } from './content-codings.js';
import { cutOff } from './disconnect.js';
import { negotiatedCoding, replayHead } from './head.js';

/** Sends an answer from its first byte, at the client's own pace, and follows it to its end. */
export async function replay(res: Response, { head, body: source, live }: Answer): Promise<void> {
  const body = begin(res, head);
  if (Buffer.isBuffer(source)) return void body.end(source);
  if (live) res.flushHeaders();
  const end = await new Pump(source, res, { after: 0, body }).done;
  // To end it cleanly would pass a part of the answer off as the whole.
  if (end === 'ended') body.end();
  else cutOff(res);
}

/** A copy of all the bytes of an answer that has ended. Undefined if they are gone. */
export async function bytesOf({ body }: Answer): Promise<Buffer | undefined> {
  if (Buffer.isBuffer(body)) return Buffer.from(body);
  const chunks: Buffer[] = [];
  for (let cursor = 0; ;) {
    const page = await body.read(cursor);
    if (!page || page.state === 'broken') return undefined;
    chunks.push(...page.chunks);
    if ((cursor = page.next) >= page.last) return Buffer.concat(chunks);
  }
}

/** Sets the head, and returns where the bytes go: through a decoder, if this client needs one. */
function begin(res: Response, head: string): Writable {
  replayHead(res, head);
  const coding = res.hasHeader('content-encoding') && negotiatedCoding(res.getHeaders());
  const decoder = coding && !res.req.acceptsEncodings(coding) && codingNamed(coding)?.decoder();
  if (!decoder) return res;
  res.removeHeader('Content-Encoding');
  res.removeHeader('Content-Length');
  // A failure destroys the response, which is all that can be done about it.
  pipeline(decoder, res, () => {});
  return decoder;
}
