import type { ServerResponse } from 'node:http';
import { jsonOf } from '../protocol/messages.js';
import { Refusal } from '../protocol/refusals.js';
import { Recency } from '../recency.js';

export const LISTEN = 'subscriptions/listen';
/** A stream keeps its whole request for as long as it is open. */
const MAX_LISTEN_CHARACTERS = 32 * 1024;

const LISTEN_TOO_LARGE = new Refusal(
  413,
  'listen_too_large',
  `${LISTEN} is longer than ${MAX_LISTEN_CHARACTERS} characters. Name fewer resources in each.`,
);

interface Listener {
  res: ServerResponse;
  /** Held because its signal, which tells the SDK of an abort, is collected along with it. */
  request: Request;
}

export function checkListenSize(body: unknown): Refusal | undefined {
  return (jsonOf(body)?.length ?? Infinity) > MAX_LISTEN_CHARACTERS ? LISTEN_TOO_LARGE : undefined;
}

/** The open `subscriptions/listen` streams. Past the limit, the oldest is closed. */
export class ListenStreams {
  readonly #listeners = new Recency<Listener>();

  constructor(private readonly limit: number) {}

  add(listener: Listener): void {
    if (listener.res.destroyed) return;
    const listeners = this.#listeners;
    listeners.use(listener);
    listener.res.on('close', () => listeners.delete(listener));
    if (listeners.size <= this.limit) return;
    const oldest = listeners.oldest()!;
    listeners.delete(oldest);
    oldest.res.destroy();
  }
}
