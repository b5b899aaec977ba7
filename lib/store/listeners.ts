import { warn } from './warning.js';

type Listener = (message: string) => unknown;

/** This process's subscribers, by channel. */
export class Listeners {
  readonly #channels = new Map<string, Set<{ listener: Listener }>>();
  /** A listener may publish, and its message must not overtake the one being delivered. */
  readonly #undelivered: [channel: string, message: string][] = [];
  #warned = false;

  /** Returns the function that removes it. */
  add(channel: string, listener: Listener): () => void {
    const subscribers = this.#channels.get(channel) ?? new Set();
    const subscriber = { listener };
    this.#channels.set(channel, subscribers.add(subscriber));
    return () => {
      if (subscribers.delete(subscriber) && subscribers.size === 0) this.#channels.delete(channel);
    };
  }

  has(channel: string): boolean {
    return this.#channels.has(channel);
  }

  channels(): Iterable<string> {
    return this.#channels.keys();
  }

  deliver(channel: string, message: string): void {
    if (this.#undelivered.push([channel, message]) > 1) return;
    for (const next of this.#undelivered) this.#deliverOne(...next);
    this.#undelivered.length = 0;
  }

  #deliverOne(channel: string, message: string): void {
    const subscribers = this.#channels.get(channel);
    if (!subscribers) return;
    for (const subscriber of Array.from(subscribers)) {
      if (!subscribers.has(subscriber)) continue;
      try {
        const result = subscriber.listener(message);
        if (result) Promise.resolve(result).catch((error: unknown) => this.#report(error));
      } catch (error) {
        this.#report(error);
      }
    }
  }

  #report(error: unknown): void {
    if (this.#warned) return;
    this.#warned = true;
    // The error's own text may quote the message, which can hold a session id.
    const kind = error instanceof Error ? error.name : 'an error';
    warn('subscriber_failed', `A message from the store was dropped: its reader threw ${kind}.`);
  }
}
