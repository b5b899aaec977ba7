import type { ServerResponse } from 'node:http';
import type { Log, LogPage, LogTerms, LogWriter } from '../../store/contract.js';
import { Pump } from '../../stream/pump.js';
import { eventOf, idLine, KEEP_ALIVE, openEventStream } from '../../stream/sse.js';
import { failure, type RequestId, responseJson, RpcCode } from '../protocol.js';
import { MAX_UNREAD_BYTES, NO_NEWS, type ReplyStream } from '../reply.js';
import type { CallEventIds } from './call-event-ids.js';

const RECONNECT_MS = 1000;
/** A log always keeps its newest event, so a larger answer would push other callers' logs out. */
const MAX_KEPT_ANSWER_BYTES = 8 * 2 ** 20;
const NOT_KEPT = failure(
  RpcCode.serverError,
  'The call has finished, but its answer was too large to keep for a client that reconnects.',
);

/** `ttlMs` is how long an answer waits for a client that was cut off. */
export const CALL_TERMS: LogTerms = {
  kind: 'events',
  maxBytes: MAX_UNREAD_BYTES,
  ttlMs: 5 * 60_000,
};

/** The event stream of one POST: what the server writes to it, and the POST's own response. */
export class CallStream implements ReplyStream {
  /** Follows the log for the client. A request that resumes the stream here takes this over. */
  reader: Pump;
  /** Settles once the end is stored and the POST is over, with whether the POST took it all. */
  readonly done: Promise<boolean>;
  bytes = 0;
  readonly #writer: LogWriter;
  /** By cursor. The log may lose them, to its limit or to a full store, but the POST must not. */
  readonly #unsentAnswers = new Map<number, { json: string; kept: boolean }>();
  #last = 0;
  #markEnded = () => {};
  readonly #ended = new Promise<void>((resolve) => (this.#markEnded = resolve));

  constructor(
    log: Log,
    terms: LogTerms,
    private readonly res: ServerResponse,
    private readonly ids: CallEventIds,
  ) {
    this.#writer = log.open(terms);
    // The head and the first event go out in one write.
    res.cork();
    openEventStream(res);
    const encode = (page: LogPage) => this.#encode(page);
    const view = skippingGaps(log, this.#prime());
    this.reader = new Pump(view, res, { after: 0, encode, keepAlive: KEEP_ALIVE });
    this.done = this.#finish(this.reader);
  }

  send(json: string): Promise<void> {
    this.#append(json);
    return this.reader.caughtUp();
  }

  answer(json: string): void {
    const fits = Buffer.byteLength(json) <= MAX_KEPT_ANSWER_BYTES;
    this.#append(fits ? json : responseJson(idOfAnswer(json), NOT_KEPT));
    this.#unsentAnswers.set(this.#last, { json, kept: fits });
  }

  end(): void {
    // After an outage the store repeats the end by itself.
    this.#writer.end().then(this.#markEnded, this.#markEnded);
  }

  #append(json: string): void {
    this.#writer.append(eventOf('message', json));
    this.#last += 1;
    this.bytes += json.length;
  }

  /** No id goes out before every instance can find the log, unless the store is down. */
  async #prime(): Promise<void> {
    await this.#writer.flush().catch(() => {});
    this.res.write(openingOf(this.ids, 0));
    this.res.uncork();
  }

  #encode({ chunks, next }: LogPage): Buffer {
    const events = chunks.map((event, index) => {
      const cursor = next - chunks.length + index + 1;
      const answer = this.#unsentAnswers.get(cursor);
      this.#unsentAnswers.delete(cursor);
      return answer?.kept === false ? Buffer.from(eventOf('message', answer.json)) : event;
    });
    return this.ids.frames({ chunks: events, next });
  }

  async #finish(pump: Pump): Promise<boolean> {
    const end = await pump.done;
    const stayed = end === 'ended' || end === 'broken';
    if (stayed) {
      await this.#ended;
      for (const { json } of this.#unsentAnswers.values()) {
        const chunks = [Buffer.from(eventOf('message', json))];
        this.res.write(this.ids.frames({ chunks, next: this.#last }));
      }
    }
    this.res.end();
    await this.#ended;
    return stayed;
  }
}

/** Reads no more of a long answer than its start, where `responseJson` puts the id. */
function idOfAnswer(json: string): RequestId {
  return JSON.parse(/"id":(-?\d+|"(?:[^"\\]|\\.)*")/.exec(json)![1]!) as RequestId;
}

/** The first thing on a stream. At least a comment, since some proxies wait for the body. */
export function openingOf(
  { name, primed }: { name: string; primed: boolean },
  cursor: number,
): string {
  return primed ? `${idLine(name, cursor)}retry: ${RECONNECT_MS}\ndata: \n\n` : ': open\n\n';
}

/**
 * A pump gives up a reader that the log has overtaken. This view lets it skip to what is left, so
 * that a slow client loses old notifications and not the answer after them.
 */
export function skippingGaps(log: Log, opened?: Promise<void>): Pick<Log, 'read' | 'watch'> {
  const view: Pick<Log, 'read' | 'watch'> = {
    watch: (wake) => log.watch(wake),
    async read(after) {
      await opened;
      if (after === Infinity) return NO_NEWS;
      const page = await log.read(after);
      return page && { ...page, epoch: '', first: 0 };
    },
  };
  return view;
}
