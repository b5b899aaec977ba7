import { admitCall } from '../access/attribution.js';
import type { Visit } from '../access/visit.js';
import { isCacheable } from '../answer-cache.js';
import { type CallContext, CONTEXT, uncharged } from '../call-context.js';
import {
  isRequest,
  type Message,
  responseJson,
  resultJson,
  type RpcRequest,
  toolError,
} from '../protocol/messages.js';
import { Refusal, SERVER_FAILED, SHUTTING_DOWN, unsupportedVersion } from '../protocol/refusals.js';
import { Reply } from '../protocol/reply.js';
import { versionHeader } from '../protocol/versions.js';
import { Lease } from '../server/lease.js';
import { webRequestOf } from '../server/request-info.js';
import type { Services } from '../services.js';
import { forward } from './forward.js';
import { checkListenSize, LISTEN, ListenStreams } from './listen-streams.js';
import { type PooledServer, ServerPool, type StatelessServer } from './pool.js';
import { needsSdk, poolKeyOf, prepare, serveWithPooled } from './reuse.js';
import { RunningRequests } from './running.js';
import { isV2, SdkHandlers } from './sdk.js';

const SDK_MISMATCH =
  'The MCP server comes from another copy of @modelcontextprotocol/server than sessionward ' +
  'loads, so clients fall back to sessions. Install one copy, and do not bundle it apart.';

/** Serves protocol version 2026-07-28, in which each request stands alone. */
export class StatelessEra {
  readonly sdk = new SdkHandlers();
  readonly pool: ServerPool;
  readonly #listeners: ListenStreams;
  readonly #running: RunningRequests;

  constructor(private readonly services: Services) {
    this.pool = new ServerPool(services.settings);
    this.#listeners = new ListenStreams(services.settings.maxServerlessStreams);
    this.#running = new RunningRequests(services.settings.maxSessions);
  }

  async serve(visit: Visit, message: Message): Promise<Refusal | undefined> {
    const { settings, cache } = this.services;
    // Pairing needs a session.
    if (visit.mustPair) return unsupportedVersion(versionHeader(visit.req));
    if (!isRequest(message)) return this.#serveAlone(visit, message, uncharged(visit.caller));
    const tooLarge = message.method === LISTEN && checkListenSize(visit.req.body ?? message);
    if (tooLarge) return tooLarge;

    const key = cache && poolKeyOf(visit, message);
    const cached = key && isCacheable(message) ? cache.get(message.method + key) : undefined;
    if (cached) return answer(visit, resultJson(message.id, cached));

    const { context, refusal } = await admitCall(settings, visit, message);
    if (refusal !== undefined) {
      const result = { ...toolError(refusal).result, resultType: 'complete' };
      return answer(visit, responseJson(message.id, { result }));
    }
    return this.#serveAlone(visit, message, context, key);
  }

  /** Bounds the requests that hold a server, and sees that no failure leaves one open. */
  async #serveAlone(visit: Visit, message: Message, context: CallContext, key?: string) {
    const { settings, leases, closed } = this.services;
    if (closed) return SHUTTING_DOWN;
    const { principal } = visit.caller;
    const refusal = this.#running.enter(principal);
    if (refusal) return refusal;
    const pooled = key === undefined ? undefined : this.pool.take(key);
    const lease = pooled?.lease ?? new Lease(settings, leases);
    try {
      const built = pooled ?? (await this.#build(lease, visit, message, key));
      if (built instanceof Refusal) return built;
      if (isPooled(built)) {
        const request = message as RpcRequest;
        if (!needsSdk(built, request)) {
          const call = { visit, request, context };
          return await serveWithPooled(this.services, this.pool, built, call);
        }
        built.handedOver = true;
        await built.transport.close();
      }
      return await this.#serveWithSdk(built, visit, message, context);
    } catch (error) {
      settings.core.warnings.fault('server_failed', 'An MCP server threw', error, visit.req);
      void lease.close('failed');
      return SERVER_FAILED;
    } finally {
      this.#running.leave(principal);
    }
  }

  async #build(
    lease: Lease,
    visit: Visit,
    message: Message,
    key: string | undefined,
  ): Promise<StatelessServer | Refusal> {
    const { settings, cache } = this.services;
    const generation = cache?.generation ?? 0;
    const server = await lease.build(visit);
    const fetch = isV2(server) ? await this.sdk.fetchFor(server) : undefined;
    if (lease.closed) return SHUTTING_DOWN;
    if (!fetch) {
      if (isV2(server)) settings.core.warnings.warn('mcp_sdk_mismatch', SDK_MISMATCH, visit.req);
      void lease.close('finished');
      return unsupportedVersion(versionHeader(visit.req));
    }
    const built = { lease, server, fetch };
    if (key === undefined) return built;
    const request = message as RpcRequest;
    return (await prepare(this.services, this.pool, built, request, { key, generation })) ?? built;
  }

  async #serveWithSdk(
    built: StatelessServer,
    visit: Visit,
    message: Message,
    context: CallContext,
  ) {
    const { req, res, authInfo } = visit;
    const { id, method } = message as Partial<RpcRequest>;
    const abort = new AbortController();
    const cancel = () => abort.abort();
    if (res.destroyed) cancel();
    res.on('close', cancel);
    const reply = new Reply(res);
    reply.wait();

    const request = Object.assign(webRequestOf(req, abort.signal), { [CONTEXT]: context });
    const response = await built.fetch(request, message, authInfo);
    const forwarding = forward(response, reply, res, id).catch(() => void res.destroy());
    if (method === LISTEN) {
      // The stream holds no server, so it counts with the streams and not with the requests.
      this.#listeners.add({ res, request });
    } else {
      await forwarding;
      res.off('close', cancel);
    }
    void built.lease.close('finished');
    return undefined;
  }
}

function answer({ res }: Visit, json: string): undefined {
  new Reply(res).answer(json);
}

function isPooled(built: StatelessServer): built is PooledServer {
  return 'transport' in built;
}
