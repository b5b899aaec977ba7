const EMPTY = Buffer.alloc(0);

/**
 * The bytes of one answer. They are copied, since a handler may reuse its buffer, and never into
 * Node's pool, where a few stored bytes would keep a whole slab alive.
 */
export class Recording {
  length = 0;
  #buffer = EMPTY;

  constructor(private readonly maxBytes: number) {}

  get capacity(): number {
    return this.#buffer.length;
  }

  /** Returns false, and adds nothing, if the chunk would pass the limit. */
  append(chunk: string | Uint8Array, encoding: BufferEncoding | undefined): boolean {
    const needed = this.length + Buffer.byteLength(chunk, encoding);
    if (needed > this.maxBytes) return false;
    if (needed > this.capacity) {
      this.#resize(Math.min(this.maxBytes, Math.max(needed, 2 * this.capacity)));
    }
    if (typeof chunk === 'string') {
      this.length += this.#buffer.write(chunk, this.length, encoding);
    } else {
      this.#buffer.set(chunk, this.length);
      this.length = needed;
    }
    return true;
  }

  /** Bytes are never rewritten, so the view stays true. */
  from(offset: number): Buffer {
    return this.#buffer.subarray(offset, this.length);
  }

  /** All the bytes, in a buffer with no slack. */
  whole(): Buffer {
    if (this.capacity > this.length) this.#resize(this.length);
    return this.#buffer;
  }

  #resize(capacity: number): void {
    const buffer = Buffer.allocUnsafeSlow(capacity);
    if (this.length > 0) this.#buffer.copy(buffer, 0, 0, this.length);
    this.#buffer = buffer;
  }
}
