import type { ServerResponse } from 'node:http';
import type * as Sdk from '@modelcontextprotocol/server' with { 'resolution-mode': 'require' };
import { sendJson } from '../../http/respond.js';
import type { Notice } from '../instances.js';
import { failure, type RequestId, responseJson, RpcCode } from '../protocol.js';
import type { Reply } from '../reply.js';
import type { Build, ConnectableServer } from '../server.js';
import type { AuthInfo } from '../visit.js';

type SdkCopy = Pick<typeof Sdk, 'createMcpHandler' | 'McpServer' | 'Server'>;

/** A v2 server that was built for a stateless request. */
export interface StatelessServer {
  build: Build;
  server: ConnectableServer;
  /** Serves one request with it, after all the checks of the stateless era. */
  fetch: (request: Request, body: unknown, auth?: AuthInfo) => Promise<Response>;
  /** The SDK checks `Mcp-Param-*` headers for an `McpServer`, and not for a bare `Server`. */
  checksParams: boolean;
}

const DATA = 'data: ';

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
  async bind(build: Build, server: ConnectableServer): Promise<StatelessServer | undefined> {
    const copy =
      [...this.#handlers.keys()].find((sdk) => owns(sdk, server)) ?? (await load(server));
    if (!copy) return undefined;
    const handler = this.#handlerOf(copy);
    const fetch: StatelessServer['fetch'] = (request, parsedBody, authInfo) => {
      this.#servers.set(request, server);
      return handler.fetch(request, { parsedBody, authInfo });
    };
    return { build, server, fetch, checksParams: server instanceof copy.McpServer };
  }

  /** Tells the `subscriptions/listen` streams. */
  announce(notice: Notice): void {
    for (const { notify } of this.#handlers.values()) {
      if (notice.kind === 'resource') notify.resourceUpdated(notice.uri);
      else notify[`${notice.kind}Changed`]();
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

/** Writes the SDK's web Response to the client, through a reply that may be streaming already. */
export async function forward(
  response: Response,
  reply: Reply,
  res: ServerResponse,
  id: RequestId | undefined,
): Promise<void> {
  if (response.headers.get('content-type')?.startsWith('text/event-stream')) {
    return forwardEvents(response.body!, reply);
  }
  const json = await response.text();
  if (response.status === 200) return reply.answer(json);
  if (res.headersSent) {
    const refused = failure(RpcCode.serverError, `Refused with status ${response.status}: ${json}`);
    return reply.answer(json.includes('"jsonrpc"') ? json : responseJson(id ?? 0, refused));
  }
  const challenge = response.headers.get('www-authenticate');
  if (challenge) res.setHeader('WWW-Authenticate', challenge);
  sendJson(res, response.status, json);
  reply.answer(undefined);
}

async function forwardEvents(body: ReadableStream<Uint8Array>, reply: Reply): Promise<void> {
  const decoder = new TextDecoder();
  let unfinished = '';
  /** A client that takes no stream gets the last message, which is the answer. */
  let unsent: string | undefined;
  for await (const chunk of body) {
    const lines = (unfinished + decoder.decode(chunk, { stream: true })).split('\n');
    unfinished = lines.pop()!;
    for (const line of lines.filter((each) => each.startsWith(DATA))) {
      const json = line.slice(DATA.length);
      const sending = reply.relate(json);
      unsent = sending ? undefined : json;
      await sending;
    }
  }
  reply.answer(unsent);
}
