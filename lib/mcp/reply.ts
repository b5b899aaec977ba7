import type { IncomingMessage, ServerResponse } from 'node:http';
import { sendJson } from '../http/respond.js';
import { eventOf, openEventStream } from '../stream/sse.js';
import { type CallStream, privateStream } from './call-stream.js';

const JSON_TYPE = /application\/(?:json|\*)|\*\/\*/i;
const STREAM_TYPE = /text\/(?:event-stream|\*)|\*\/\*/i;

/** A call that has run this long becomes a stream, so that its client has an id to resume from. */
export const PRIME_AFTER_MS = 50;
/** Where no id can be given yet, a stream is only worth having for its keep-alives. */
const STREAM_AFTER_MS = 1000;

export function acceptsJson({ headers }: IncomingMessage): boolean {
  return !headers.accept || JSON_TYPE.test(headers.accept);
}

export function acceptsStream({ headers }: IncomingMessage): boolean {
  return !headers.accept || STREAM_TYPE.test(headers.accept);
}

/** The response to one POST: JSON where that will do, and a stream where it will not. */
export class Reply {
  readonly #answers: string[] = [];
  #awaited: number;
  #stream: CallStream | undefined;
  #timer: NodeJS.Timeout | undefined;
  #markFinished: (() => void) | undefined;

  constructor(
    private readonly res: ServerResponse,
    private readonly openStream: (res: ServerResponse) => CallStream = privateStream,
    private readonly batchSize?: number,
  ) {
    this.#awaited = batchSize ?? 1;
  }

  get streaming(): boolean {
    return this.#stream !== undefined;
  }

  /** Resolves once every request has been settled. */
  async finished(): Promise<void> {
    if (this.#awaited > 0) await new Promise<void>((resolve) => (this.#markFinished = resolve));
  }

  /** Says that an answer will take a while, if it has not come already. */
  wait(ms = STREAM_AFTER_MS): void {
    // A handler that waits for nothing has answered by then, and costs no timer.
    process.nextTick(() => {
      if (this.#awaited > 0) this.#timer ??= setTimeout(() => this.stream(), ms).unref();
    });
  }

  /** Switches to a stream. Undefined if the client takes none, or has left with no id to resume. */
  stream(): CallStream | undefined {
    const { res } = this;
    if (this.#stream || res.destroyed || res.headersSent) return this.#stream;
    if (!acceptsStream(res.req)) return undefined;
    const stream = (this.#stream = this.openStream(res));
    for (const json of this.#answers.splice(0)) stream.answer(json);
    return stream;
  }

  /** Sends a message ahead of the answer. Resolves once the client has kept up. */
  relate(json: string): Promise<void> | undefined {
    return this.stream()?.send(json);
  }

  /** Settles one request. One that was cancelled has no answer. */
  answer(json: string | undefined, status = 200): void {
    if (json !== undefined) {
      if (this.#stream) this.#stream.answer(json);
      else this.#answers.push(json);
    }
    if (--this.#awaited > 0) return;
    clearTimeout(this.#timer);
    this.#markFinished?.();
    if (this.#stream) this.#stream.end();
    else if (!this.res.headersSent) this.#sendWhole(status);
  }

  #sendWhole(status: number): void {
    const { res } = this;
    const answers = this.#answers;
    if (answers.length > 0 && acceptsJson(res.req)) {
      const json = this.batchSize === undefined ? answers[0]! : `[${answers.join(',')}]`;
      return sendJson(res, status, json);
    }
    openEventStream(res);
    res.end(answers.map((json) => eventOf('message', json)).join(''));
  }
}
