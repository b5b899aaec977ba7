import type { IncomingMessage, ServerResponse } from 'node:http';
import { EventLog } from '../../http/event-log.js';
import { sendJson } from '../../http/respond.js';
import { DEFAULT_KEEP_ALIVE_MS, openEventStream } from '../../http/viewer.js';

/** A call that has run this long becomes a stream, which has keep-alives and can be resumed. */
const STREAM_AFTER_MS = 1000;

export const CALL_LOG_LIMITS = { maxBytes: 4 * 2 ** 20, keepAliveMs: DEFAULT_KEEP_ALIVE_MS };

const JSON_TYPE = /application\/(?:json|\*)|\*\/\*/i;
const STREAM_TYPE = /text\/(?:event-stream|\*)|\*\/\*/i;

export function acceptsJson({ headers }: IncomingMessage): boolean {
  return !headers.accept || JSON_TYPE.test(headers.accept);
}

export function acceptsStream({ headers }: IncomingMessage): boolean {
  return !headers.accept || STREAM_TYPE.test(headers.accept);
}

/** Where a reply gets its log, if it turns into a stream. */
export interface ReplyStreams {
  open(res: ServerResponse): EventLog;
  ended?(log: EventLog): void;
}

/** An event with an id would invite the client to resume, which takes a session. */
class UnresumableLog extends EventLog {
  override eventId(): string {
    return '';
  }
}

const UNRESUMABLE: ReplyStreams = {
  open(res) {
    const log = new UnresumableLog(CALL_LOG_LIMITS);
    log.attach(res, 0);
    return log;
  },
};

/** The response to one POST: JSON where that will do, and a stream where it will not. */
export class Reply {
  readonly #answers: string[] = [];
  #awaited: number;
  #log: EventLog | undefined;
  #timer: NodeJS.Timeout | undefined;
  #written: Promise<void> | undefined;

  constructor(
    private readonly res: ServerResponse,
    private readonly streams = UNRESUMABLE,
    private readonly batchSize?: number,
  ) {
    this.#awaited = batchSize ?? 1;
  }

  /** Says that an answer will take a while, if it has not come already. */
  wait(): void {
    if (this.#awaited > 0) this.#timer ??= setTimeout(() => this.stream(), STREAM_AFTER_MS).unref();
  }

  /** Switches to a stream. Undefined if the client takes none, or has left with no id to resume. */
  stream(): EventLog | undefined {
    if (this.#log || this.res.destroyed || this.res.headersSent) return this.#log;
    if (!acceptsStream(this.res.req)) return undefined;
    const log = (this.#log = this.streams.open(this.res));
    for (const json of this.#answers.splice(0)) this.#inTurn(() => log.append('message', json));
    return log;
  }

  /** Sends a message ahead of the answer. Resolves once the client has kept up. */
  relate(json: string): Promise<void> | undefined {
    const log = this.stream();
    log?.append('message', json);
    return log?.drained();
  }

  /** Settles one request. One that was cancelled has no answer. */
  answer(json: string | undefined, status = 200): void {
    const log = this.#log ?? (acceptsJson(this.res.req) ? undefined : this.stream());
    if (json !== undefined) {
      if (log) this.#inTurn(() => log.append('message', json));
      else this.#answers.push(json);
    }
    if (--this.#awaited > 0) return;

    clearTimeout(this.#timer);
    if (!log) return this.#finishPlain(status);
    this.#inTurn(() => {
      log.end();
      this.streams.ended?.(log);
    });
  }

  #finishPlain(status: number): void {
    const { res } = this;
    if (res.headersSent) return;
    if (this.#answers.length === 0) {
      openEventStream(res);
      res.end();
      return;
    }
    const json = this.batchSize === undefined ? this.#answers[0]! : `[${this.#answers.join(',')}]`;
    sendJson(res, status, json);
  }

  /** A large answer would push out of the log whatever a slow client has yet to read. */
  #inTurn(write: () => void): void {
    this.#written = Promise.resolve(this.#written)
      .then(() => this.#log?.drained())
      .then(write);
  }
}
