import type { Socket } from 'node:net';
import type { Request, Response } from 'express';
import { isClosed, onceClosed } from '../http/closing.js';
import { closeConnectionAfter } from '../http/respond.js';
import type { Core } from '../registry/core.js';

const LAST_KEEP_ALIVE_MS = 500;

/**
 * Decides which requests a draining router still takes. The official clients retry neither a 503
 * nor a reset, so it takes each POST whose client could not have known of the shutdown: one that
 * came before it, and the next on a connection that had been promised to stay open.
 */
export class Arrivals {
  #beingServed = 0;
  readonly #promised = new Set<Socket>();

  constructor(private readonly core: Core) {}

  get busy(): boolean {
    return this.#beingServed > 0 || this.#promised.size > 0;
  }

  /** Gives whether the request came in time. */
  enter(req: Request, res: Response): boolean {
    const { socket } = req;
    const { draining } = this.core;
    const wasPromised = draining && this.#promised.delete(socket);
    if (wasPromised) socket.setTimeout(0);
    if (draining) closeConnectionAfter(res);
    if (isClosed(res)) return false;

    const inTime = req.method === 'POST' && (!draining || wasPromised);
    if (inTime) this.#beingServed += 1;
    onceClosed(res, () => {
      if (inTime) this.#beingServed -= 1;
      if (this.core.draining && req.httpVersionMajor === 1 && socket.writable)
        this.#keepBriefly(socket);
    });
    return inTime;
  }

  /** No connection may hold up the shutdown for long, though it goes on to another route. */
  #keepBriefly(socket: Socket): void {
    const forget = () => this.#promised.delete(socket);
    this.#promised.add(socket.setTimeout(LAST_KEEP_ALIVE_MS).once('close', forget));
    setTimeout(forget, LAST_KEEP_ALIVE_MS).unref();
  }
}
