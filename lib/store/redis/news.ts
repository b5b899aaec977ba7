import { isUtf8 } from 'node:buffer';
import type { LogPage } from '../contract.js';
import { SMALL_BYTES } from './lua/bulk.js';

/** A reader may be this many messages behind, as when they arrive together, and still need no fetch. */
const MAX_KEPT = 3;

/** Whether the chunks can travel in a message, which is text. */
export function isShortText(chunks: Buffer[]): boolean {
  const length = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
  return length <= SMALL_BYTES && chunks.every((chunk) => isUtf8(chunk));
}

/**
 * The message that brings a page to a log's followers: a line of figures, which ends with the
 * chunks' lengths in bytes, and then the chunks. `lua/logs.ts` writes the same for what it stores.
 */
export function newsOf({ epoch, state, first, next, chunks }: LogPage, after: number): string {
  const lengths = chunks.map(({ length }) => length).join(' ');
  return `${epoch} ${state} ${first} ${after} ${next} ${lengths}\n${chunks.join('')}`;
}

/** The pages that came with a log's latest messages. They can be ahead of what Redis holds. */
export class News {
  #kept: { after: number; page: LogPage }[] = [];

  get latest(): LogPage | undefined {
    return this.#kept.at(-1)?.page;
  }

  /** An empty message says only that the log has changed, so that Redis must be asked. */
  hear(message: string): void {
    if (!message) return void (this.#kept = []);
    const lineEnd = message.indexOf('\n');
    const words = message.slice(0, lineEnd).split(' ');
    const [epoch, state] = [words[0]!, words[1] as LogPage['state']];
    const [first, after, last] = [Number(words[2]), Number(words[3]), Number(words[4])];
    const bytes = Buffer.from(message.slice(lineEnd + 1));
    let at = 0;
    const chunks = words.slice(5).map((length) => bytes.subarray(at, (at += Number(length))));
    if (this.latest?.epoch !== epoch) this.#kept = [];
    if (this.#kept.length === MAX_KEPT) this.#kept.shift();
    this.#kept.push({ after, page: { epoch, state, first, last, chunks, next: last } });
  }

  /** What follows the cursor, if a message has brought it. */
  pageAfter(cursor: number): LogPage | undefined {
    const found = this.#kept.findLast(({ after, page }) => after <= cursor && cursor < page.next);
    if (!found) return undefined;
    const { epoch, state, first, last } = this.latest!;
    if (first > cursor) return undefined;
    const { chunks, next } = found.page;
    const seen = cursor - found.after;
    // Bytes come as one chunk. One event has no cursor inside it, so `seen` is 0 for that.
    const rest = chunks.length === 1 ? [chunks[0]!.subarray(seen)] : chunks.slice(seen);
    return { epoch, state, first, last, chunks: rest, next };
  }
}
