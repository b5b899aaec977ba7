import type { Visit } from '../access/visit.js';
import type { McpSettings } from '../options.js';
import type { ConnectableServer, McpCloseReason } from './factory.js';

/** One server that serves two clients sends each the other's answers (CVE-2026-25536). */
const inUse = new WeakSet<ConnectableServer>();

/** One call of the app's factory, from then until its `onClose` callbacks have run. */
export class Lease {
  readonly #callbacks: ((reason: McpCloseReason) => unknown)[] = [];
  #server: ConnectableServer | undefined;
  #building: Promise<unknown> | undefined;
  #closing: { reason: McpCloseReason; done: Promise<void> } | undefined;
  #callbacksRan = false;

  /** `open` holds every lease that has yet to finish closing. */
  constructor(
    private readonly settings: McpSettings,
    private readonly open: Set<Lease>,
  ) {
    open.add(this);
  }

  get closed(): boolean {
    return this.#closing !== undefined;
  }

  /** Rejects if the factory throws, or returns something that cannot serve. */
  build(visit: Visit, sessionId?: string, resurrected = false): Promise<ConnectableServer> {
    return (this.#building = this.#build(visit, sessionId, resurrected));
  }

  /** Never rejects. The first reason stands. */
  close(reason: McpCloseReason): Promise<void> {
    this.#closing ??= { reason, done: this.#close(reason) };
    return this.#closing.done;
  }

  async #build({ req, caller }: Visit, sessionId: string | undefined, resurrected: boolean) {
    const onClose = (callback: (reason: McpCloseReason) => unknown) => {
      if (this.#callbacksRan) void this.#attempt(() => callback(this.#closing!.reason));
      else this.#callbacks.push(callback);
    };
    const server = await this.settings.server({ req, caller, sessionId, resurrected, onClose });
    if (typeof server?.connect !== 'function') {
      throw new TypeError('"server" must return an MCP server: an object with connect(transport).');
    }
    if (inUse.has(server)) {
      throw new TypeError('"server" returned a server that is in use. Build a new one each time.');
    }
    inUse.add(server);
    return (this.#server = server);
  }

  async #close(reason: McpCloseReason): Promise<void> {
    // Whoever called `build` reports its failure.
    await this.#building?.catch(() => {});
    const server = this.#server;
    if (server) {
      await this.#attempt(() => server.close?.());
      inUse.delete(server);
    }
    this.#callbacksRan = true;
    await Promise.all(this.#callbacks.map((callback) => this.#attempt(() => callback(reason))));
    this.open.delete(this);
  }

  async #attempt(step: () => unknown): Promise<void> {
    try {
      await step();
    } catch (error) {
      this.settings.core.warnings.fault('close_failed', 'Closing an MCP server threw', error);
    }
  }
}
