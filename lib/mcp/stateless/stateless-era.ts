import type { ServerResponse } from 'node:http';
import { Refusal } from '../../refusal.js';
import { budgetOwnerOf } from '../../registry/caller.js';
import { Quota } from '../../registry/quota.js';
import { type CallContext, chargeCall, CONTEXT, uncharged, webRequestOf } from '../call-context.js';
import { Crowd } from '../crowd.js';
import type { McpSettings } from '../options.js';
import {
  isRequest,
  jsonOf,
  type Message,
  responseJson,
  resultJson,
  type RpcRequest,
  toolError,
} from '../protocol.js';
import { SERVER_FAILED, SHUTTING_DOWN, unavailable, unsupportedVersion } from '../refusals.js';
import { Reply } from '../reply.js';
import type { Ticket } from '../reuse/pool.js';
import type { Reuse } from '../reuse/reuse.js';
import type { Build, Builds } from '../server.js';
import { PROVISIONAL, versionHeader, type Visit } from '../visit.js';
import { forward, isV2, SdkHandlers, type StatelessServer } from './sdk.js';

const LISTEN = 'subscriptions/listen';
/** A stream keeps its whole request for as long as it is open. */
const MAX_LISTEN_CHARACTERS = 32 * 1024;
const MIN_RUNNING_EACH = 256;
/** How many principals, or addresses, it takes to use up all the running requests. */
const SHARES = 4;

const LISTEN_TOO_LARGE = new Refusal(
  'listen_too_large',
  `${LISTEN} is longer than ${MAX_LISTEN_CHARACTERS} characters. Name fewer resources in each.`,
);

const TOO_MANY_RUNNING = unavailable(
  'request_limit_reached',
  'Too many stateless requests are running. The server can raise maxSessions.',
);

const SDK_MISMATCH =
  'The MCP server comes from another copy of @modelcontextprotocol/server than sessionward ' +
  'loads, so clients fall back to sessions. Install one copy, and do not bundle it apart.';

interface Listener {
  res: ServerResponse;
  /** Held because its signal, which tells the SDK of an abort, is collected along with it. */
  request: Request;
}

/** Serves protocol version 2026-07-28, in which each request stands alone. */
export class StatelessEra {
  readonly sdk = new SdkHandlers();
  readonly #listeners = new Crowd<Listener>();
  /** The requests that hold a server. */
  readonly #running: Quota;

  constructor(
    private readonly settings: McpSettings,
    private readonly builds: Builds,
    private readonly reuse: Reuse | undefined,
  ) {
    const each = Math.max(MIN_RUNNING_EACH, settings.maxSessions);
    this.#running = new Quota({ each, total: SHARES * each });
  }

  async serve(visit: Visit, message: Message): Promise<Refusal | undefined> {
    const { req, res, caller, access } = visit;
    // Pairing needs a session.
    if (access === PROVISIONAL) return unsupportedVersion(versionHeader(req));
    if (!isRequest(message)) return this.#run(visit, message, uncharged(caller));
    if (message.method === LISTEN) {
      const length = jsonOf(req.body ?? message)?.length ?? Infinity;
      if (length > MAX_LISTEN_CHARACTERS) return LISTEN_TOO_LARGE;
    }

    const ticket = this.reuse?.pool.ticketFor(visit, message);
    const cached = ticket && this.reuse!.answer(ticket.stamp, ticket.envelope, message);
    if (cached) return answer(res, resultJson(message.id, cached));

    const charged = await chargeCall(this.settings, visit, message);
    if (!('refusal' in charged)) return this.#run(visit, message, charged, ticket);
    const result = { ...toolError(charged.refusal).result, resultType: 'complete' };
    return answer(res, responseJson(message.id, { result }));
  }

  /** Bounds the requests that hold a server, and sees that no failure leaves one open. */
  async #run(visit: Visit, message: Message, context: CallContext, ticket?: Ticket) {
    if (this.builds.stopped) return SHUTTING_DOWN;
    const giveBack = this.#running.take(budgetOwnerOf(visit.caller));
    if (!giveBack) return TOO_MANY_RUNNING;
    const pool = this.reuse?.pool;
    const lent = ticket && pool!.take(ticket);
    const build = lent?.build ?? this.builds.add();
    try {
      const built = lent ?? (await this.#build(build, visit));
      if (built instanceof Refusal) return built;
      const pooled = lent ?? (ticket && (await pool!.adopt(built, ticket)));
      if (pool && pooled && isRequest(message)) {
        if (!pool.needsSdk(pooled, message))
          return await pool.serve(pooled, visit, message, context);
        await pool.handOver(pooled);
      }
      return await this.#serveWithSdk(built, visit, message, context);
    } catch (error) {
      this.settings.core.warnings.fault('server_failed', 'An MCP server threw', error, visit.req);
      void build.close('failed');
      return SERVER_FAILED;
    } finally {
      giveBack();
    }
  }

  async #build(build: Build, visit: Visit): Promise<StatelessServer | Refusal> {
    const server = await build.run(visit);
    const built = isV2(server) ? await this.sdk.bind(build, server) : undefined;
    if (build.closed) return SHUTTING_DOWN;
    if (built) return built;
    if (isV2(server)) this.settings.core.warnings.warn('mcp_sdk_mismatch', SDK_MISMATCH, visit.req);
    void build.close('finished');
    return unsupportedVersion(versionHeader(visit.req));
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
      this.#addListener({ res, request }, budgetOwnerOf(visit.caller));
    } else {
      await forwarding;
      res.off('close', cancel);
    }
    void built.build.close('finished');
    return undefined;
  }

  #addListener(listener: Listener, owner: string): void {
    if (listener.res.destroyed) return;
    const listeners = this.#listeners;
    listeners.add(listener, owner);
    listener.res.on('close', () => listeners.delete(listener));
    if (listeners.size > this.settings.maxServerlessStreams) listeners.evict().res.destroy();
  }
}

function answer(res: ServerResponse, json: string): undefined {
  new Reply(res).answer(json);
}
