import { pipeline, type Writable } from 'node:stream';
import type { Response } from 'express';
import type { Claim } from '../claim.js';
import { codingNamed } from '../content-codings.js';
import type { WaitingRoom } from '../waiting-room.js';
import type { Answer } from '../write.js';
import { negotiatedCoding, replayHead } from './head.js';

/** compression() adds `flush`, and holds a stream back until it is called. */
type Flushable = Response & { flush?: () => void };

export function replay(res: Response, { head, body }: Answer): void {
  begin(res, head).end(body);
}

/**
 * Sends an answer that is still being written, from its first byte and at the client's own pace.
 * Returns false, having sent nothing, if too many duplicates wait already.
 */
export function follow(res: Flushable, claim: Claim, waitingRoom: WaitingRoom): boolean {
  const leave = waitingRoom.enter(claim.lease.write, () => res.destroy());
  if (!leave) return false;
  const body = begin(res, claim.head);
  let sent = 0;
  let congested = false;
  let silence: NodeJS.Timeout | undefined;

  const stop = () => {
    leave();
    stopWatching();
    clearTimeout(silence);
  };

  function pump(): void {
    const { recording, patienceMs } = claim;
    if (body.writableEnded) return;
    // Ending it cleanly would pass a part of the answer off as the whole.
    if (!recording || patienceMs <= 0 || res.destroyed) {
      stop();
      return void res.destroy();
    }
    if (claim.state === 'ended') {
      stop();
      return void body.end(recording.from(sent));
    }
    if (!congested && sent < recording.length) {
      congested = !body.write(recording.from(sent));
      sent = recording.length;
      res.flush?.();
    }
    clearTimeout(silence);
    if (patienceMs < Infinity) silence = setTimeout(() => claim.stall(), patienceMs);
  }

  const stopWatching = claim.watch(pump);
  res.once('close', stop);
  res.flushHeaders();
  body.on('drain', () => {
    congested = false;
    if (claim.state !== 'ended') pump();
  });
  pump();
  return true;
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
