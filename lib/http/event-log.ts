import { randomBytes } from 'node:crypto';
import type { ServerResponse } from 'node:http';
import { Viewer } from './viewer.js';

/** What an event costs beyond its text, so that tiny events cannot outgrow the bound. */
const BYTES_PER_EVENT = 64;
const EVENT_ID = /^([\w-]{12})\.(\d{1,15})$/;

export interface EventLogOptions {
  /** The oldest events leave past this. The newest always stays, whatever its size. */
  maxBytes: number;
  keepAliveMs: number;
}

export interface EventPosition {
  logId: string;
  sequence: number;
}

/** Reads a `Last-Event-ID`. Undefined means that no log of ours can have issued it. */
export function parseEventId(eventId: unknown): EventPosition | undefined {
  const match = typeof eventId === 'string' ? EVENT_ID.exec(eventId.trim()) : null;
  return match ? { logId: match[1]!, sequence: Number(match[2]) } : undefined;
}

/**
 * A bounded log of server-sent events, numbered from 1. Viewers read it at their own pace through
 * a cursor, so replay and live delivery are one path, and a slow viewer queues nothing.
 */
export class EventLog {
  /** Random, so that an event id from another stream or an earlier process matches nothing. */
  readonly id = randomBytes(9).toString('base64url');
  readonly #options: EventLogOptions;
  readonly #frames = new Map<number, string>();
  readonly #viewers = new Set<Viewer>();
  #first = 1;
  #last = 0;
  #bytes = 0;
  #ended = false;

  constructor(options: EventLogOptions) {
    this.#options = options;
  }

  /** The oldest event still held. */
  get first(): number {
    return this.#first;
  }
  get last(): number {
    return this.#last;
  }
  get bytes(): number {
    return this.#bytes;
  }
  get ended(): boolean {
    return this.#ended;
  }
  get viewerCount(): number {
    return this.#viewers.size;
  }

  eventId(sequence: number): string {
    return `${this.id}.${sequence}`;
  }

  frameAt(sequence: number): string | undefined {
    return this.#frames.get(sequence);
  }

  /** Neither argument may hold a line break; `JSON.stringify` writes none. */
  append(event: string, json: string): void {
    if (this.#ended) return;
    this.#last += 1;
    const frame = `id: ${this.eventId(this.#last)}\nevent: ${event}\ndata: ${json}\n\n`;
    this.#frames.set(this.#last, frame);
    this.#bytes += sizeOf(frame);
    this.trim(this.#options.maxBytes);
    for (const viewer of this.#viewers) viewer.catchUp();
  }

  /** Drops the oldest events until the log fits. The newest always stays. */
  trim(maxBytes: number): void {
    while (this.#bytes > maxBytes && this.#first < this.#last) {
      this.#bytes -= sizeOf(this.#frames.get(this.#first)!);
      this.#frames.delete(this.#first++);
    }
  }

  /** Opens an SSE response that gets `preamble`, then every held event after number `after`. */
  attach(res: ServerResponse, after: number, preamble = ''): void {
    if (res.destroyed) return;
    const next = Math.min(Math.max(after + 1, this.#first), this.#last + 1);
    const viewer = new Viewer(this, res, next, this.#options.keepAliveMs, () =>
      this.#viewers.delete(viewer),
    );
    this.#viewers.add(viewer);
    viewer.open(preamble);
  }

  /** Resolves once every viewer has caught up or left. A producer that can wait awaits this. */
  async drained(): Promise<void> {
    await Promise.all([...this.#viewers].map((viewer) => viewer.drained()));
  }

  /** Takes no more events. Each viewer's response ends once it has had them all. */
  end(): void {
    this.#ended = true;
    for (const viewer of this.#viewers) viewer.catchUp();
  }

  /** Ends every viewer's response now, and keeps the events for the next. */
  disconnect(): void {
    for (const viewer of this.#viewers) viewer.close();
  }
}

function sizeOf(frame: string): number {
  return Buffer.byteLength(frame) + BYTES_PER_EVENT;
}
