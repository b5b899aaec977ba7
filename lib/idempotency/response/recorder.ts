import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { Readable } from 'node:stream';
import { andThen, type Awaitable, isPending } from '../../awaitable.js';
import type { Claim } from '../claim.js';
import { encodeHead, headOf, negotiatedCoding, type ResponseHead } from './head.js';

type Method = (this: ServerResponse, ...args: unknown[]) => unknown;
type Writer = Record<'writeHead' | 'write' | 'end', Method>;

export interface RecorderHooks {
  remember(status: number): boolean;
  /** Runs between the handler's last byte and the storing of its answer. */
  beforeEnd?: (() => PromiseLike<unknown>) | undefined;
}

/**
 * Copies a response into its claim. It goes by the handler's calls and not by `finish`, which
 * never fires once the client has gone.
 */
export class Recorder {
  #state: 'waiting' | 'recording' | 'over' = 'waiting';
  /** What `Content-Length` still promises. */
  #owed = Infinity;
  /** Calls that wait for the store, so that no client has an answer that a retry would miss. */
  #held: (() => unknown)[] | undefined;
  #congested = false;
  /** A compression() after us drops whatever the handler writes once the client has gone. */
  #compressed = false;
  readonly #earlier: OutgoingHttpHeaders;

  constructor(
    private readonly res: ServerResponse,
    private readonly claim: Claim,
    private readonly hooks: RecorderHooks,
  ) {
    this.#earlier = res.getHeaders();
  }

  start(): void {
    const { res } = this;
    const writer = res as unknown as Writer;
    const { writeHead, write, end } = writer;
    writer.writeHead = (...args) => this.#writeHead(writeHead, args);
    writer.write = (...args) => this.#write(write, args);
    writer.end = (...args) => this.#end(end, args);
    // Read now: a stream helper that destroys the request also takes its socket away.
    const { socket } = res.req;
    if (res.destroyed) this.#onClose(socket);
    else res.on('close', () => this.#onClose(socket));
  }

  #writeHead(writeHead: Method, args: unknown[]): unknown {
    if (this.#state !== 'waiting') return writeHead.apply(this.res, args);
    // Read first: earlier middleware adds its own headers during the call, which may also throw.
    const head = headOf(this.res, args);
    const result = writeHead.apply(this.res, args);
    this.#begin(head, false);
    return result;
  }

  #write(write: Method, args: unknown[]): unknown {
    const { res } = this;
    if (isChunk(args[0])) this.#record(args, false);
    if (this.#state === 'recording' && this.#owed <= 0) this.#finish();
    if (this.#held) return this.#held.push(() => write.apply(res, args)) > 0;

    const flowing = write.apply(res, args);
    // With no client Node leaves the head open, and an error page would pass for the answer's end.
    if (res.destroyed && !res.headersSent) res.writeHead(res.statusCode);
    // With no client there is no `drain`, and a handler that waited for it would never end.
    if (res.destroyed && this.#state === 'recording' && this.claim.recording) return true;
    this.#congested = flowing === false;
    return flowing;
  }

  #end(end: Method, args: unknown[]): unknown {
    const { res } = this;
    const [chunk] = args;
    const valid = isChunk(chunk) || !chunk || typeof chunk === 'function';
    if (valid) this.#record(args, true);
    if (valid && this.#state === 'recording') this.#finish(isChunk(chunk) ? args : ['']);
    if (!this.#held) return end.apply(res, args);

    Object.defineProperty(res, 'writableEnded', { value: true, configurable: true });
    this.#held.push(() => end.apply(res, args));
    return res;
  }

  #begin(head: ResponseHead, ending: boolean): void {
    // Node is about to throw, and the app's error handler will answer instead.
    if (!(head.status >= 100 && head.status <= 999)) return;
    if (!this.hooks.remember(head.status)) {
      this.#state = 'over';
      return void this.claim.release();
    }
    this.#state = 'recording';
    this.#compressed = negotiatedCoding(head.headers) !== undefined;
    if (hasBody(this.res, head.status)) {
      this.#owed = Number(head.headers['content-length'] ?? Infinity);
    }
    this.claim.accept(encodeHead(head, this.#earlier), ending);
  }

  #record(args: unknown[], ending: boolean): void {
    const [chunk] = args;
    const last = ending && !this.hooks.beforeEnd;
    if (this.#state === 'waiting') this.#begin(headOf(this.res), last);
    if (this.#state !== 'recording' || !isChunk(chunk)) return;
    this.claim.append(chunk, encodingOf(args), last);
    if (this.#owed < Infinity) this.#owed -= Buffer.byteLength(chunk, encodingOf(args));
  }

  /** `endArguments` are those of the `end` call that finished the answer, if one did. */
  #finish(endArguments?: unknown[]): void {
    const { res, claim } = this;
    this.#state = 'over';
    if (this.#owed > 0 && this.#owed < Infinity) claim.lose();
    const stored: Awaitable<void> = andThen(this.hooks.beforeEnd?.(), () => claim.end());
    if (!isPending(stored)) return;

    if (!res.headersSent) commitHead(res, endArguments);
    const held: (() => unknown)[] = (this.#held = []);
    stored
      .then(() => {
        this.#held = undefined;
        // Middleware below us asks this before it ends the response.
        Reflect.deleteProperty(res, 'writableEnded');
        for (const call of held) call();
      })
      .then(undefined, (error: Error) => res.destroy(error));
  }

  #onClose(socket: Socket): void {
    if (this.#state === 'over') return;
    const { res, claim } = this;
    // The app destroyed the response with an error, as `pipeline` does when its source fails.
    if (res.errored) return this.#breakOff(500);
    claim.abandon();
    if (this.#congested) res.emit('drain');
    // After a throw that follows the first write, Express cuts the socket and never calls `end`.
    const cutByServer = !socket.readableEnded && !socket.errored;
    if (cutByServer || this.#compressed) claim.stall();
    // A pipe stops when its client goes, and `sendFile` destroys a source that it pipes later.
    res.on('unpipe', (source) => this.#onSourceGone(source));
    res.on('pipe', (source) => source.once('close', () => this.#onSourceGone(source)));
  }

  #onSourceGone(source: Readable): void {
    if (source.readableEnded) return;
    const error: NodeJS.ErrnoException | null = source.errored;
    const failed = error && error.code !== 'ERR_STREAM_PREMATURE_CLOSE';
    this.#breakOff(failed ? 500 : this.res.statusCode);
  }

  /** The rest of the answer will never come. `status` stands for one that had not begun. */
  #breakOff(status: number): void {
    if (this.#state === 'waiting') this.#begin({ status, phrase: '', headers: {} }, true);
    if (this.#state !== 'recording') return;
    this.#state = 'over';
    this.claim.lose();
    void this.claim.end();
  }
}

/** Fixes the head as `end` would have, so that the app sees a response that has been sent. */
function commitHead(res: ServerResponse, endArguments: unknown[] | undefined): void {
  const framed = ['content-length', 'transfer-encoding', 'trailer'].some((name) =>
    res.hasHeader(name),
  );
  if (endArguments && !framed && hasBody(res, res.statusCode)) {
    const chunk = endArguments[0] as string | Uint8Array;
    res.setHeader('Content-Length', Buffer.byteLength(chunk, encodingOf(endArguments)));
  }
  res.writeHead(res.statusCode);
}

function hasBody(res: ServerResponse, status: number): boolean {
  return status !== 204 && status !== 304 && res.req.method !== 'HEAD';
}

function isChunk(value: unknown): value is string | Uint8Array {
  return typeof value === 'string' || ArrayBuffer.isView(value);
}

function encodingOf([, encoding]: unknown[]): BufferEncoding | undefined {
  return typeof encoding === 'string' && Buffer.isEncoding(encoding) ? encoding : undefined;
}
