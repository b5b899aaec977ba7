import type { ServerResponse } from 'node:http';
import type { Claim } from '../claim.js';
import type { WaitingRoom } from '../waiting-room.js';
import type { Answer } from '../write.js';
import { replayHead } from './head.js';

/** compression() adds `flush`, and holds a stream back until it is called. */
type Flushable = ServerResponse & { flush?: () => void };

export function replay(res: ServerResponse, { head, body }: Answer): void {
  replayHead(res, head);
  res.end(body);
}

/**
 * Sends an answer that is still being written, from its first byte and at the client's own pace.
 * Returns false, having sent nothing, if too many duplicates wait already.
 */
export function follow(res: Flushable, claim: Claim, waitingRoom: WaitingRoom): boolean {
  const leave = waitingRoom.enter(claim.lease.write.id, () => res.destroy());
  if (!leave) return false;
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
    if (res.writableEnded) return;
    // Ending it cleanly would pass a part of the answer off as the whole.
    if (!recording || patienceMs <= 0 || res.destroyed) {
      stop();
      return void res.destroy();
    }
    if (claim.state === 'ended') {
      stop();
      return void res.end(recording.from(sent));
    }
    if (!congested && sent < recording.length) {
      congested = !res.write(recording.from(sent));
      sent = recording.length;
      res.flush?.();
    }
    clearTimeout(silence);
    if (patienceMs < Infinity) silence = setTimeout(() => claim.stall(), patienceMs);
  }

  const stopWatching = claim.watch(pump);
  res.once('close', stop);
  replayHead(res, claim.head);
  res.flushHeaders();
  res.on('drain', () => {
    congested = false;
    if (claim.state !== 'ended') pump();
  });
  pump();
  return true;
}
