import type { ServerResponse } from 'node:http';

/** Well inside the 60 s for which nginx and most balancers let a connection idle. */
export const DEFAULT_KEEP_ALIVE_MS = 15_000;

/** A viewer that takes nothing for this many keep-alive periods is dropped. */
const MAX_STALLED_PERIODS = 4;

interface FrameSource {
  readonly last: number;
  readonly ended: boolean;
  frameAt(sequence: number): string | undefined;
}

/** Starts an SSE response that `compression()` and nginx will pass on as it is written. */
export function openEventStream(res: ServerResponse): void {
  res.statusCode = 200;
  res.setHeader('Content-Type', 'text/event-stream');
  res.setHeader('Cache-Control', 'no-cache, no-transform');
  res.setHeader('X-Accel-Buffering', 'no');
  res.flushHeaders();
}

/** One response that follows an event log, and never has more than one write waiting. */
export class Viewer {
  #congestion: { periods: number; waiting: (() => void)[] } | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly log: FrameSource,
    private readonly res: ServerResponse,
    private next: number,
    private readonly keepAliveMs: number,
    private readonly onGone: () => void,
  ) {}

  open(preamble: string): void {
    const { res } = this;
    openEventStream(res);
    if (res.req.method === 'HEAD') return this.close();
    res.on('close', () => this.#leave());
    res.on('drain', () => {
      if (this.#timer) this.#resume();
    });
    this.#timer = setInterval(() => this.#keepAlive(), this.keepAliveMs).unref();
    if (preamble) this.#write(preamble);
    this.catchUp();
  }

  catchUp(): void {
    for (; this.next <= this.log.last; this.next += 1) {
      const frame = this.log.frameAt(this.next);
      // The log has moved on. The client will learn of the gap when it reconnects.
      if (frame === undefined) return this.close();
      if (this.#congestion) return;
      this.#write(frame);
    }
    if (this.log.ended && !this.#congestion) this.close();
  }

  drained(): Promise<void> {
    return new Promise((resolve) => {
      if (this.#congestion) this.#congestion.waiting.push(resolve);
      else resolve();
    });
  }

  close(): void {
    // A polite end would wait for as long as a stalled client cares to keep the socket.
    if (this.#congestion) this.res.destroy();
    else this.res.end();
    this.#leave();
  }

  #write(text: string): void {
    if (!this.res.write(text)) this.#congestion = { periods: 0, waiting: [] };
  }

  #resume(): void {
    const waiting = this.#congestion?.waiting ?? [];
    this.#congestion = undefined;
    this.catchUp();
    this.#release(waiting);
  }

  /** Producers wait on while the viewer is congested again. */
  #release(waiting: (() => void)[]): void {
    if (this.#congestion) this.#congestion.waiting = waiting;
    else for (const resolve of waiting) resolve();
  }

  #keepAlive(): void {
    if (!this.#congestion) this.#write(': keep-alive\n\n');
    else if (++this.#congestion.periods > MAX_STALLED_PERIODS) this.close();
  }

  #leave(): void {
    const waiting = this.#congestion?.waiting ?? [];
    clearInterval(this.#timer);
    this.#timer = this.#congestion = undefined;
    this.#release(waiting);
    this.onGone();
  }
}
