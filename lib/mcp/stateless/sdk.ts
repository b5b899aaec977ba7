import type * as Sdk from '@modelcontextprotocol/server' with { 'resolution-mode': 'require' };
import type { AuthInfo } from '../access/visit.js';
import type { Change } from '../relay.js';
import type { ConnectableServer } from '../server/factory.js';

type SdkCopy = Pick<typeof Sdk, 'createMcpHandler' | 'McpServer' | 'Server'>;

/** Serves one request with one server, after all the checks of the stateless era. */
export type SdkFetch = (request: Request, body: unknown, auth?: AuthInfo) => Promise<Response>;

/** The SDK's two builds are two copies, and each can serve only the servers of its own classes. */
const LOADERS: (() => Promise<unknown>)[] = [
  async () => require('@modelcontextprotocol/server') as unknown,
  () => import('@modelcontextprotocol/server'),
];

/** The v2 SDK, which is loaded only once the app has built a v2 server. */
export class SdkHandlers {
  readonly #handlers = new Map<SdkCopy, Sdk.McpHttpHandler>();
  readonly #servers = new WeakMap<Request, ConnectableServer>();

  /** Undefined if the server comes from no copy of the SDK that this package can load. */
  async fetchFor(server: ConnectableServer): Promise<SdkFetch | undefined> {
    const copy =
      [...this.#handlers.keys()].find((sdk) => owns(sdk, server)) ?? (await load(server));
    if (!copy) return undefined;
    const handler = this.#handlerOf(copy);
    return (request, parsedBody, authInfo) => {
      this.#servers.set(request, server);
      return handler.fetch(request, { parsedBody, authInfo });
    };
  }

  /** Tells the `subscriptions/listen` streams. */
  announce(change: Change): void {
    for (const { notify } of this.#handlers.values()) {
      if (change.kind === 'resource') notify.resourceUpdated(change.uri);
      else notify[`${change.kind}Changed`]();
    }
  }

  async close(): Promise<void> {
    const handlers = [...this.#handlers.values()];
    this.#handlers.clear();
    await Promise.all(handlers.map((handler) => handler.close()));
  }

  #handlerOf(copy: SdkCopy): Sdk.McpHttpHandler {
    const handler =
      this.#handlers.get(copy) ??
      copy.createMcpHandler(({ requestInfo }) => this.#servers.get(requestInfo!) as Sdk.McpServer, {
        legacy: 'reject',
        // The router has its own keep-alives, and its own cap on streams.
        keepAliveMs: 0,
        maxSubscriptions: Number.MAX_SAFE_INTEGER,
      });
    this.#handlers.set(copy, handler);
    return handler;
  }
}

export function isV2(server: ConnectableServer): boolean {
  const { server: inner = server } = server as { server?: object };
  return 'getNegotiatedProtocolVersion' in inner;
}

async function load(server: ConnectableServer): Promise<SdkCopy | undefined> {
  for (const loader of LOADERS) {
    const copy = (await loader().catch(() => undefined)) as SdkCopy | undefined;
    if (copy && owns(copy, server)) return copy;
  }
  return undefined;
}

function owns({ McpServer, Server }: SdkCopy, server: ConnectableServer): boolean {
  return server instanceof McpServer || server instanceof Server;
}
