import type { ServerResponse } from 'node:http';
import type * as Sdk from '@modelcontextprotocol/server' with { 'resolution-mode': 'require' };
import { sendJson } from '../../http/respond.js';
import type { Notice } from '../instances.js';
import { type Answer, failure, type RequestId, responseJson, RpcCode } from '../protocol.js';
import type { ScopeChallenge } from '../refusals.js';
import type { Reply } from '../reply.js';
import type { Build, ConnectableServer } from '../server.js';
import type { AuthInfo } from '../visit.js';

type SdkCopy = Pick<typeof Sdk, 'createMcpHandler' | 'McpServer' | 'Server'>;

/** A v2 server that was built for a stateless request. */
export interface StatelessServer {
  build: Build;
  server: ConnectableServer;
  /** Serves one request with it, if the SDK finds its headers right and `admit` then agrees. */
  fetch: (
    request: Request,
    body: unknown,
    auth?: AuthInfo,
    admit?: () => Promise<boolean>,
  ) => Promise<Response>;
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
  readonly #servers = new WeakMap<Request, () => Promise<ConnectableServer>>();

  /** Undefined if the server comes from no copy of the SDK that this package can load. */
  async bind(build: Build, server: ConnectableServer): Promise<StatelessServer | undefined> {
    const copy =
      [...this.#handlers.keys()].find((sdk) => owns(sdk, server)) ?? (await load(server));
    if (!copy) return undefined;
    const handler = this.#handlerOf(copy);
    const fetch: StatelessServer['fetch'] = (request, parsedBody, authInfo, admit) => {
      this.#servers.set(request, async () => {
        if (admit && !(await admit())) throw new Error('The call was not admitted.');
        return server;
      });
      // A listen stream keeps its request, which must not keep the server.
      return handler
        .fetch(request, { parsedBody, authInfo })
        .finally(() => this.#servers.delete(request));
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
      copy.createMcpHandler(
        ({ requestInfo }) => this.#servers.get(requestInfo!)!() as Promise<Sdk.McpServer>,
        {
          legacy: 'reject',
          // The router has its own keep-alives, and its own cap on streams.
          keepAliveMs: 0,
          maxSubscriptions: Number.MAX_SAFE_INTEGER,
        },
      );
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

/** The scopes that the SDK has refused a request for. */
export function challengeOf({ status, headers }: Response): ScopeChallenge | undefined {
  const header = status === 403 ? headers.get('www-authenticate') : undefined;
  if (!header) return undefined;
  const attribute = (name: string) => new RegExp(` ${name}="([^"]*)"`).exec(header)?.[1];
  const scopes = attribute('scope')?.split(' ') ?? [];
  return { scopes, errorDescription: attribute('error_description') };
}

/** Writes the SDK's web Response to the client, through a reply that may be streaming already. */
export async function forward(
  response: Response,
  reply: Reply,
  res: ServerResponse,
  id: RequestId,
  listener?: { closingResult: string | undefined },
): Promise<'input required' | 'bad headers' | undefined> {
  if (response.headers.get('content-type')?.startsWith('text/event-stream')) {
    const { last, sent } = await forwardEvents(response.body!, reply);
    reply.answer(sent ? listener?.closingResult : last);
    return outcomeOf(last);
  }
  const json = await response.text();
  if (response.status === 200) {
    reply.answer(json);
  } else if (res.headersSent) {
    const refused = failure(RpcCode.serverError, `Refused with status ${response.status}: ${json}`);
    reply.answer(json.includes('"jsonrpc"') ? json : responseJson(id, refused));
  } else {
    sendJson(res, response.status, json);
    reply.answer(undefined);
  }
  // Of the errors that have this status, a handler can cause only a missing capability.
  const unserved = response.status === 400 && !json.includes(`${RpcCode.missingClientCapability}`);
  return unserved ? 'bad headers' : outcomeOf(json);
}

function outcomeOf(json: string | undefined): 'input required' | undefined {
  // Most answers are not worth parsing to find out.
  const { result } = (json?.includes('"input_required"') ? JSON.parse(json) : {}) as Answer;
  return result?.resultType === 'input_required' ? 'input required' : undefined;
}

/** A client that takes no stream is sent nothing here. The last message is its answer. */
async function forwardEvents(body: ReadableStream<Uint8Array>, reply: Reply) {
  const decoder = new TextDecoder();
  let unfinished = '';
  let last: string | undefined;
  for await (const chunk of body) {
    const lines = (unfinished + decoder.decode(chunk, { stream: true })).split('\n');
    unfinished = lines.pop()!;
    for (const line of lines.filter((each) => each.startsWith(DATA))) {
      await reply.relate((last = line.slice(DATA.length)));
    }
  }
  return { last, sent: reply.streaming };
}
