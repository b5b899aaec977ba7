import { PAGE_BYTES } from '../contract.js';

/** What an event costs on the heap beyond its text, so that tiny events cannot outgrow a bound. */
export const BYTES_PER_EVENT = 64;
/** Events sent in one go may pass `maxBytes` by this much, until their readers have had a turn. */
export const MAX_BURST_BYTES = 16 * 2 ** 20;
/** An open log may hold this much that is not counted against the room for all logs. */
export const UNCOUNTED_BYTES = 4096;
const FIRST_BLOCK_BYTES = 512;

/** What one log holds in this process. Cursors are as `LogPage` describes them. */
export interface LogContent {
  readonly first: number;
  readonly last: number;
  /** The memory that it takes. */
  readonly size: number;
  append(chunk: string | Uint8Array): void;
  /** `from` is at least `first`, and less than `last`. */
  read(from: number): { chunks: Buffer[]; next: number };
}

/** Bytes in blocks of one page each, so that a cursor finds its block by division. */
export class Bytes implements LogContent {
  readonly first = 0;
  last = 0;
  size = 0;
  readonly #blocks: Buffer[] = [];
  /** A reader may still be sending a view of a block. */
  #lent = false;

  append(chunk: string | Uint8Array): void {
    let rest = typeof chunk === 'string' ? Buffer.from(chunk) : chunk;
    while (rest.length > 0) {
      const used = this.last % PAGE_BYTES;
      const length = Math.min(rest.length, PAGE_BYTES - used);
      this.#blockOf(used + length).set(rest.subarray(0, length), used);
      this.last += length;
      rest = rest.subarray(length);
    }
  }

  /** Bytes are never rewritten, so a view of them stays true. */
  read(from: number) {
    this.#lent = true;
    const start = from - (from % PAGE_BYTES);
    const next = Math.min(this.last, start + PAGE_BYTES);
    return {
      chunks: [this.#blocks[start / PAGE_BYTES]!.subarray(from - start, next - start)],
      next,
    };
  }

  /**
   * Old blocks wait for a full collection, with up to 64 MB of others. So unless they were read,
   * their memory is transferred to new buffers, which the next minor collection frees.
   */
  discard(): void {
    const transfer = this.#blocks.splice(0).map(({ buffer }) => buffer as ArrayBuffer);
    if (!this.#lent && transfer.length > 0) structuredClone(undefined, { transfer });
  }

  /** The block at the end, grown if need be. None is from Node's pool, which it would keep alive. */
  #blockOf(length: number): Buffer {
    const index = Math.floor(this.last / PAGE_BYTES);
    const block = this.#blocks[index];
    if (block && block.length >= length) return block;
    const wanted = Math.max(length, 2 * this.last, FIRST_BLOCK_BYTES);
    const grown = Buffer.allocUnsafeSlow(Math.min(wanted, PAGE_BYTES));
    block?.copy(grown);
    this.size += grown.length - (block?.length ?? 0);
    return (this.#blocks[index] = grown);
  }
}

/** Whole events, of which the oldest can leave. */
export class Events implements LogContent {
  first = 0;
  last = 0;
  size = 0;
  /** By the cursor before each. Latin-1 text holds any bytes, in far less room than a Buffer. */
  readonly #events = new Map<number, string>();

  append(chunk: string | Uint8Array): void {
    const event = Buffer.from(chunk).toString('latin1');
    this.#events.set(this.last++, event);
    this.size += event.length + BYTES_PER_EVENT;
  }

  /** Unlike other content, it may also be read from its end, which gives no chunks. */
  read(from: number) {
    const chunks: Buffer[] = [];
    let next = from;
    for (let size = 0; next < this.last; next += 1) {
      const event = this.#events.get(next)!;
      size += event.length + BYTES_PER_EVENT;
      if (size > PAGE_BYTES && next > from) break;
      chunks.push(Buffer.from(event, 'latin1'));
    }
    return { chunks, next };
  }

  /** Drops the oldest until the rest fit. The newest always stays, as does all from `upTo` on. */
  trim(maxBytes: number, upTo = Infinity): void {
    while (this.size > maxBytes && this.first < Math.min(upTo, this.last - 1)) this.dropOldest();
  }

  dropOldest(): void {
    this.size -= this.#events.get(this.first)!.length + BYTES_PER_EVENT;
    this.#events.delete(this.first++);
  }
}
