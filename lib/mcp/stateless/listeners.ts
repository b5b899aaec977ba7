import { budgetOwnerOf } from '../../registry/caller.js';
import { Crowd } from '../crowd.js';
import type { McpSettings } from '../options.js';
import { type RequestId, responseJson } from '../protocol.js';
import { headerBytesOf, type Visit } from '../visit.js';

/** How long a client may take to read the end of a stream that is being closed. */
const LINGER_MS = 1000;
/** What a stream takes on the heap beside its request, as measured. */
const BYTES_PER_STREAM = 29 * 1024;

/** An open `subscriptions/listen` stream. */
export class Listener {
  /** Set once the router has ended it: the result that tells the client that this was meant. */
  closingResult: string | undefined;

  constructor(
    readonly visit: Visit,
    private readonly id: RequestId,
    private readonly abort: AbortController,
    /** Held because its signal, which tells the SDK of an abort, is collected along with it. */
    readonly request: Request,
  ) {}

  end(): void {
    const _meta = { 'io.modelcontextprotocol/subscriptionId': this.id };
    this.closingResult = responseJson(this.id, { result: { resultType: 'complete', _meta } });
    this.abort.abort();
    const { res } = this.visit;
    setTimeout(() => res.writableFinished || res.destroy(), LINGER_MS).unref();
  }
}

/** The streams hold no server, so they are limited apart from the running requests. */
export class Listeners {
  readonly #open = new Crowd<Listener>();

  constructor(private readonly settings: McpSettings) {}

  add(listener: Listener, bodyBytes: number): void {
    const { req, res, caller } = listener.visit;
    if (res.destroyed) return;
    if (this.settings.core.draining) return listener.end();
    const bytes = BYTES_PER_STREAM + headerBytesOf(req) + bodyBytes;
    this.#open.add(listener, budgetOwnerOf(caller), bytes);
    res.on('close', () => this.#open.delete(listener));
    for (const evicted of this.#open.trim(this.settings.serverlessStreams)) evicted.end();
  }

  end(matches: (visit: Visit) => boolean = () => true): void {
    for (const listener of this.#open) if (matches(listener.visit)) listener.end();
  }
}
