import type { IncomingMessage, ServerResponse } from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';

/** Under HTTP/2 the request's stream plays the part of its socket. */
export function streamOf(req: IncomingMessage): ServerHttp2Stream | undefined {
  return req.httpVersionMajor === 2 ? (req as { stream?: ServerHttp2Stream }).stream : undefined;
}

/**
 * An HTTP/2 response has no `destroyed` of its own. It loses its socket when it closes, and has
 * another while a guard hides that its client has gone.
 */
export function isClosed(res: ServerResponse): boolean {
  return streamOf(res.req) ? (res.socket?.destroyed ?? true) : res.destroyed;
}

const queuedOn = new WeakMap<Socket, Set<() => void>>();

/**
 * Calls back once the response has closed, unless the returned function is called first. On Node 20,
 * a pipelined response that still waits for the socket is not told when that closes.
 */
export function onceClosed(res: ServerResponse, listener: () => void): () => void {
  const queued = res.socket ? undefined : queueOf(res.req.socket);
  const cancel = () => {
    res.off('close', tell);
    queued?.delete(tell);
  };
  const tell = () => {
    cancel();
    listener();
  };
  res.on('close', tell);
  queued?.add(tell);
  return cancel;
}

/** One listener serves them all, or Node would warn of a leak. */
function queueOf(socket: Socket): Set<() => void> {
  const queued = queuedOn.get(socket) ?? new Set();
  const tellAll = () => queued.forEach((tell) => tell());
  if (socket.destroyed) process.nextTick(tellAll);
  else if (!queuedOn.has(socket)) socket.once('close', tellAll);
  queuedOn.set(socket, queued);
  return queued;
}
