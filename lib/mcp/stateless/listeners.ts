import { isClosed, onceClosed } from '../../http/closing.js';
import { budgetOwnerOf } from '../../registry/caller.js';
import { headerBytesOf } from '../../registry/running-work.js';
import type { McpSettings } from '../options.js';
import { closingResult, type RequestId, responseJson } from '../protocol.js';
import { Reply } from '../reply.js';
import type { Visit } from '../visit.js';

/** How long a client may take to read the end of a stream that is being closed. */
const LINGER_MS = 1000;
/** What a stream takes on the heap beside its request, as measured. */
const BYTES_PER_STREAM = 29 * 1024;
const DATA = 'data: ';

/** An open `subscriptions/listen` stream, which the SDK writes and the router passes on. */
export class Listener {
  /** Set once the router has ended it: the result that tells the client that this was meant. */
  #closingResult: string | undefined;

  constructor(
    readonly visit: Visit,
    private readonly id: RequestId,
    /** Makes the SDK end its stream. */
    private readonly abort: AbortController,
  ) {}

  /** A client that takes no stream is sent nothing until the end. The last message is its answer. */
  async forward(events: ReadableStream<Uint8Array>): Promise<void> {
    const reply = new Reply(this.visit.res);
    const decoder = new TextDecoder();
    let unfinished = '';
    let last: string | undefined;
    for await (const chunk of events) {
      const lines = (unfinished + decoder.decode(chunk, { stream: true })).split('\n');
      unfinished = lines.pop()!;
      for (const line of lines.filter((each) => each.startsWith(DATA))) {
        await reply.relate((last = line.slice(DATA.length)));
      }
    }
    reply.answer(reply.streaming ? this.#closingResult : last);
  }

  hangUp(): void {
    this.#closingResult = responseJson(this.id, closingResult(this.id));
    this.abort.abort();
    const { res } = this.visit;
    setTimeout(() => res.writableFinished || res.destroy(), LINGER_MS).unref();
  }

  drop(): void {
    this.abort.abort();
  }
}

/** The streams hold no server, so they count as idle and not as running requests. */
export class Listeners {
  readonly #open = new Set<Listener>();

  constructor(private readonly settings: McpSettings) {}

  add(listener: Listener, events: ReadableStream<Uint8Array>, bodyBytes: number): void {
    const { req, res, caller } = listener.visit;
    const { draining, running } = this.settings.core;
    if (isClosed(res)) return listener.drop();
    listener.forward(events).catch(() => void res.destroy());
    if (draining) return listener.hangUp();
    this.#open.add(listener);
    onceClosed(res, () => {
      this.#open.delete(listener);
      running.removeStream(listener);
      listener.drop();
    });
    const bytes = BYTES_PER_STREAM + headerBytesOf(req) + bodyBytes;
    running.addStream(listener, budgetOwnerOf(caller), bytes);
  }

  end(matches: (visit: Visit) => boolean = () => true): void {
    for (const listener of this.#open) if (matches(listener.visit)) listener.hangUp();
  }
}
