import type { ServerResponse } from 'node:http';
import type { Log, LogPage, LogTerms, LogWriter } from '../store/contract.js';
import { MemoryLogs } from '../store/memory/logs.js';
import { Pump } from '../stream/pump.js';
import { eventOf, idLine, KEEP_ALIVE, openEventStream } from '../stream/sse.js';
import type { CallEventIds } from './session/call-event-ids.js';

const RECONNECT_MS = 1000;

/** `ttlMs` is how long an answer waits for a client that was cut off. */
export const CALL_TERMS: LogTerms = { kind: 'events', maxBytes: 4 * 2 ** 20, ttlMs: 5 * 60_000 };

/** Tells a pump that there is nothing to do yet. */
export const NO_NEWS: LogPage = {
  epoch: '',
  state: 'open',
  first: 0,
  last: 0,
  chunks: [],
  next: 0,
};

/** The event stream of one POST: what the server writes to it, and the POST's own response. */
export class CallStream {
  /** Follows the log for the client. A request that resumes the stream here takes this over. */
  reader: Pump;
  /** Settles once the end is stored and the POST is over, with whether the POST took it all. */
  readonly done: Promise<boolean>;
  bytes = 0;
  readonly #writer: LogWriter;
  /** By cursor. The log may lose them, to its limit or to a full store, but the POST must not. */
  readonly #unsentAnswers = new Map<number, string>();
  #last = 0;
  #markEnded = () => {};
  readonly #ended = new Promise<void>((resolve) => (this.#markEnded = resolve));

  constructor(
    log: Log,
    terms: LogTerms,
    private readonly res: ServerResponse,
    /** Only a stream that can be resumed has them. An id would invite the client to try. */
    private readonly ids?: CallEventIds,
  ) {
    this.#writer = log.open(terms);
    openEventStream(res);
    const encode = (page: LogPage) => this.#encode(page);
    const view = skippingGaps(log, ids && this.#prime(ids));
    this.reader = new Pump(view, res, { after: 0, encode, keepAlive: KEEP_ALIVE });
    this.done = this.#finish(this.reader);
  }

  /** Resolves once a client that reads from this instance has kept up. */
  send(json: string): Promise<void> {
    this.#append(json);
    return this.reader.caughtUp();
  }

  answer(json: string): void {
    this.#append(json);
    this.#unsentAnswers.set(this.#last, json);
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
  async #prime(ids: CallEventIds): Promise<void> {
    await this.#writer.flush().catch(() => {});
    this.res.write(openingOf(ids, 0));
  }

  #encode(page: LogPage): Buffer {
    const { chunks, next } = page;
    for (let back = 0; back < chunks.length; back += 1) this.#unsentAnswers.delete(next - back);
    return this.ids?.frames(page) ?? Buffer.concat(chunks);
  }

  async #finish(pump: Pump): Promise<boolean> {
    const end = await pump.done;
    const stayed = end === 'ended' || end === 'broken';
    if (stayed) {
      await this.#ended;
      for (const json of this.#unsentAnswers.values()) {
        const chunks = [Buffer.from(eventOf('message', json))];
        this.res.write(this.ids?.frames({ chunks, next: this.#last }) ?? chunks[0]!);
      }
    }
    this.res.end();
    await this.#ended;
    return stayed;
  }
}

/** A stream that nobody can resume needs no place in the store. */
export function privateStream(res: ServerResponse, maxBytes = CALL_TERMS.maxBytes): CallStream {
  const log = new MemoryLogs(Infinity).at('', '', () => 0);
  return new CallStream(log, { ...CALL_TERMS, maxBytes }, res);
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
