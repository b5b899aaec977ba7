import type { Visit } from '../access/visit.js';
import type { Outcome, Params, RpcNotification } from '../protocol/messages.js';
import type { McpCloseReason } from '../server/factory.js';
import type { Lease } from '../server/lease.js';
import { extraOf } from '../server/request-info.js';
import type { Transport } from '../server/transport.js';
import { type SessionFields, subscriptionsOf } from './record.js';

const INITIALIZED: RpcNotification = { jsonrpc: '2.0', method: 'notifications/initialized' };

interface BuiltFor {
  provisional: boolean;
  /** With `reusable`: the only audience that its answers may be cached for. */
  audience: string | undefined;
  /** The answer cache's generation at the time. */
  generation: number;
}

/** The server that a session holds for now, and what that server has been told. */
export class LiveServer {
  readonly subscriptions = new Set<string>();
  level: string | undefined;

  /** The app has announced a list change since this reusable server was built. */
  outdated = false;
  #initialized = false;
  #caughtUpWith: SessionFields | undefined;

  constructor(
    private readonly lease: Lease,
    readonly transport: Transport,
    readonly builtFor: BuiltFor,
  ) {}

  /** Builds the server and sends it the handshake. Rejects if the factory or `connect` throws. */
  async start(visit: Visit, hello: Params, resurrected: boolean): Promise<Outcome> {
    const server = await this.lease.build(visit, this.transport.sessionId, resurrected);
    if (!this.lease.closed) await server.connect(this.transport as never);
    return this.transport.ask('initialize', hello, extraOf(visit));
  }

  /** Passes on a notification. A rebuilt server has had `initialized` already. */
  notify(notification: RpcNotification = INITIALIZED): void {
    if (notification.method === INITIALIZED.method) {
      if (this.#initialized) return;
      this.#initialized = true;
    }
    this.transport.notify(notification);
  }

  /**
   * Replays the log level and subscriptions that were set on another server. Subscribing waits for
   * a visit, since the handler may want to know who is asking.
   */
  catchUp(fields: SessionFields, visit?: Visit): Promise<unknown> | undefined {
    // A provisional server is told nothing: both wait until the session pairs.
    if (fields === this.#caughtUpWith || this.builtFor.provisional) return undefined;
    if (visit) this.#caughtUpWith = fields;
    const asked: Promise<Outcome>[] = [];
    const ask = (method: string, params: Params) =>
      asked.push(this.transport.ask(method, params, visit ? extraOf(visit) : {}));

    if (fields.level !== this.level) ask('logging/setLevel', { level: fields.level });
    this.level = fields.level;
    const wanted = new Set(subscriptionsOf(fields));
    for (const uri of this.subscriptions) {
      if (wanted.has(uri)) continue;
      this.subscriptions.delete(uri);
      ask('resources/unsubscribe', { uri });
    }
    for (const uri of visit ? wanted : []) {
      if (this.subscriptions.has(uri)) continue;
      this.subscriptions.add(uri);
      ask('resources/subscribe', { uri });
    }
    return Promise.all(asked);
  }

  close(reason: McpCloseReason): Promise<void> {
    const closing = this.lease.close(reason);
    // It rejects only if the server's own `onclose` throws, by when all else is done.
    this.transport.close().catch(() => {});
    return closing;
  }
}
