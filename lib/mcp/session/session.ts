import type { Visit } from '../access/visit.js';
import type { RpcNotification, RpcRequest, RpcResponse } from '../protocol/messages.js';
import type { Refusal } from '../protocol/refusals.js';
import { FIRST_PRIMED_VERSION } from '../protocol/versions.js';
import type { LiveServer } from './live-server.js';
import type { Recorded } from './record-store.js';
import { type SessionFields, subscriptionsOf } from './record.js';
import { SessionStreams } from './streams.js';

/** The token that a session paired with. It lives in memory alone, and goes with the server. */
export interface Bond {
  token: string;
  principal: string | undefined;
  owner: string;
}

/** A request on a session, and the server that it reached. */
export interface Served {
  session: Session;
  visit: Visit;
  server: LiveServer;
}

/** A session while this instance holds anything of it: a server, a GET stream or a request. */
export class Session implements Recorded {
  saving = 0;
  unsaved = false;
  /** Set from when a slot is reserved. While `starting` is set too, it is not ready. */
  server: LiveServer | undefined;
  starting: Promise<LiveServer | Refusal> | undefined;
  /** The request that opened its GET stream, while that is open. */
  listener: Visit | undefined;
  reviewedAt: number;
  /** Whom its latest server was built for. */
  principal: string | undefined;
  /** HTTP requests that are still being prepared. */
  visits = 0;
  /** Requests that have yet to reach the server. A cancel takes its request out. */
  readonly waiting: RpcRequest[] = [];
  /** The other instances have been asked for its GET stream since it was last used. */
  sought = false;
  ended = false;
  #bond: Bond | undefined;
  #streams: SessionStreams | undefined;

  constructor(
    readonly id: string,
    readonly owner: string,
    public fields: SessionFields,
    public usedAt: number,
  ) {
    this.reviewedAt = usedAt;
  }

  get bond(): Bond | undefined {
    return this.#bond;
  }

  get streams(): SessionStreams {
    return (this.#streams ??= new SessionStreams(this.primed));
  }

  /** Most sessions never need a stream. */
  get streamsIfAny(): SessionStreams | undefined {
    return this.#streams;
  }

  get primed(): boolean {
    return (this.fields.version ?? '') >= FIRST_PRIMED_VERSION;
  }

  get listening(): boolean {
    return this.#streams?.listening ?? false;
  }

  get subscribed(): boolean {
    return subscriptionsOf(this.fields).length > 0;
  }

  get provisional(): boolean {
    return this.fields.pairs === 1 && this.bond === undefined;
  }

  get callCount(): number {
    return this.waiting.length + (this.server?.transport.callCount ?? 0);
  }

  get busy(): boolean {
    return this.visits > 0 || this.callCount > 0;
  }

  /** What was sent to one account cannot be replayed once the session no longer acts for it. */
  bind(bond: Bond | undefined): void {
    if (this.#bond && this.#bond.owner !== bond?.owner) this.#streams?.forget();
    this.#bond = bond;
  }

  /** Takes a request off the waiting list. False if a cancel got there first. */
  proceed(request: RpcRequest | undefined): boolean {
    const index = request ? this.waiting.indexOf(request) : -1;
    if (index >= 0) this.waiting.splice(index, 1);
    return index >= 0;
  }

  /** Takes an answer or a notification from the client. True if no other instance needs it. */
  receive(message: RpcNotification | RpcResponse): boolean {
    const { server } = this;
    if (!('method' in message)) return server?.transport.answer(message) ?? false;
    if (message.method === 'notifications/cancelled') {
      const { requestId, reason } = message.params ?? {};
      if (server?.transport.cancel(requestId, reason)) return true;
      return this.proceed(this.waiting.find(({ id }) => id === requestId));
    }
    if (!this.starting) server?.notify(message);
    return false;
  }
}
