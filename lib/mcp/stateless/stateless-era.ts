import type { ServerResponse } from 'node:http';
import { Refusal, SHUTTING_DOWN } from '../../refusal.js';
import { budgetOwnerOf } from '../../registry/caller.js';
import type { OwnerName } from '../../registry/core.js';
import { Quota } from '../../registry/quota.js';
import { reaches } from '../../store/owner.js';
import { CONTEXT, webRequestOf } from '../call-context.js';
import { privateStream } from '../call-stream.js';
import { Charge } from '../charge.js';
import type { McpSettings } from '../options.js';
import {
  Envelope,
  isRequest,
  jsonOf,
  type Message,
  responseJson,
  resultJson,
  type RpcRequest,
  STATELESS_VERSION,
  toolError,
} from '../protocol.js';
import { insufficientScope, SERVER_FAILED, unavailable, unsupportedVersion } from '../refusals.js';
import { Reply } from '../reply.js';
import type { Ticket } from '../reuse/pool.js';
import type { Reuse } from '../reuse/reuse.js';
import type { Build, Builds } from '../server.js';
import { PROVISIONAL, versionHeader, type Visit } from '../visit.js';
import { Listener, Listeners } from './listeners.js';
import { challengeOf, forward, isV2, SdkHandlers, type StatelessServer } from './sdk.js';

const LISTEN = 'subscriptions/listen';
/** A stream keeps its whole request for as long as it is open. */
const MAX_LISTEN_CHARACTERS = 32 * 1024;
const MIN_RUNNING_EACH = 256;
/** How many principals, or addresses, it takes to use up all the running requests. */
const SHARES = 4;

/** The parameter that each method mirrors in `Mcp-Name`. */
const NAMED_BY = new Map([
  ['tools/call', 'name'],
  ['prompts/get', 'name'],
  ['resources/read', 'uri'],
]);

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

/** Serves protocol version 2026-07-28, in which each request stands alone. */
export class StatelessEra {
  readonly sdk = new SdkHandlers();
  readonly listeners: Listeners;
  /** The requests that hold a server. */
  readonly #running = new Set<Visit>();
  readonly #quota: Quota;

  constructor(
    private readonly settings: McpSettings,
    private readonly builds: Builds,
    private readonly reuse: Reuse | undefined,
  ) {
    const each = Math.max(MIN_RUNNING_EACH, settings.maxSessions);
    this.#quota = new Quota({ each, total: SHARES * each });
    this.listeners = new Listeners(settings);
  }

  get busy(): boolean {
    return this.#running.size > 0;
  }

  async serve(visit: Visit, message: Message): Promise<Refusal | undefined> {
    const { req, res, access } = visit;
    // Pairing needs a session.
    if (access === PROVISIONAL) return unsupportedVersion(versionHeader(req));
    const charge = new Charge(this.settings, visit, isRequest(message) ? message : {});
    if (!isRequest(message)) return this.#run(visit, message, charge);
    if (message.method === LISTEN && lengthOf(visit, message) > MAX_LISTEN_CHARACTERS) {
      return LISTEN_TOO_LARGE;
    }

    const plain = headersMatch(visit, message);
    const ticket = plain ? this.reuse?.pool.ticketFor(visit, message) : undefined;
    const cached = ticket && this.reuse!.answer(ticket.stamp, ticket.envelope, message);
    if (cached) return answer(res, resultJson(message.id, cached));

    // A plain call that is over budget costs no server. Any other waits for the SDK's checks.
    if (plain && !(await charge.pay())) return answer(res, overBudget(message, charge));
    const refusal = await this.#run(visit, message, charge, ticket);
    if (refusal && refusal !== SERVER_FAILED) charge.refund();
    return refusal;
  }

  /** In this era, to drop the connection is to cancel the call. */
  forget({ owner, tenant }: OwnerName): void {
    const matches = ({ caller }: Visit) => caller.owner === owner && reaches(tenant, caller.tenant);
    this.listeners.end(matches);
    for (const visit of this.#running) if (matches(visit)) visit.res.destroy();
  }

  /** Bounds the requests that hold a server, and sees that no failure leaves one open. */
  async #run(visit: Visit, message: Message, charge: Charge, ticket?: Ticket) {
    if (this.settings.core.draining) return SHUTTING_DOWN;
    const giveBack = this.#quota.take(budgetOwnerOf(visit.caller));
    if (!giveBack) return TOO_MANY_RUNNING;
    this.#running.add(visit);
    const pool = this.reuse?.pool;
    const lent = ticket && pool!.take(ticket);
    const build = lent?.build ?? this.builds.add();
    try {
      const built = lent ?? (await this.#build(build, visit));
      if (built instanceof Refusal) return built;
      const pooled = lent ?? (ticket && (await pool!.adopt(built, ticket)));
      if (pool && pooled && isRequest(message)) {
        if (!pool.needsSdk(pooled, message))
          return await pool.serve(pooled, visit, message, charge);
        await pool.handOver(pooled);
      }
      const refusal = await this.#serveWithSdk(built, visit, message, charge);
      void build.close('finished');
      return refusal;
    } catch (error) {
      this.settings.core.warnings.fault('server_failed', 'An MCP server threw', error, visit.req);
      void build.close('failed');
      return SERVER_FAILED;
    } finally {
      this.#running.delete(visit);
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

  async #serveWithSdk(built: StatelessServer, visit: Visit, message: Message, charge: Charge) {
    const { req, res, authInfo } = visit;
    const { id = 0, method } = message as Partial<RpcRequest>;
    const abort = new AbortController();
    const cancel = () => abort.abort();
    if (res.destroyed) cancel();
    res.on('close', cancel);
    // Each message is sent before the next is read, so the stream need keep no earlier one.
    const reply = new Reply(res, () => privateStream(res, 1));
    reply.wait();

    const request = webRequestOf(req, abort.signal);
    Object.defineProperty(request, CONTEXT, { get: () => charge.context });
    const fetched = await built.fetch(request, message, authInfo, () => charge.pay());
    const response =
      charge.refusal === undefined ? fetched : new Response(overBudget({ id }, charge));
    const challenge = challengeOf(response);
    if (challenge && !res.headersSent) return insufficientScope(challenge, authInfo);

    const listener = method === LISTEN ? new Listener(visit, id, abort, request) : undefined;
    const forwarding = forward(response, reply, res, id, listener).catch(() => void res.destroy());
    if (listener) {
      this.listeners.add(listener, lengthOf(visit, message));
      return undefined;
    }
    const outcome = await forwarding;
    res.off('close', cancel);
    if (outcome === 'bad headers') charge.refund();
    if (outcome === 'input required') charge.expectAnotherRound();
    return undefined;
  }
}

/** Whether the headers plainly say what the body does. The SDK judges any other request. */
function headersMatch({ req }: Visit, { method, params }: RpcRequest): boolean {
  const { headers } = req;
  const parameter = NAMED_BY.get(method);
  const name = headers['mcp-name'] as string | undefined;
  return (
    params?._meta?.[Envelope.version] === STATELESS_VERSION &&
    versionHeader(req) === STATELESS_VERSION &&
    headers['mcp-method'] === method &&
    /^application\/json *(?:;|$)/i.test(headers['content-type'] ?? '') &&
    (!parameter || (name !== undefined && name === params[parameter] && !name.startsWith('=?')))
  );
}

function lengthOf({ req }: Visit, message: Message): number {
  return jsonOf(req.body ?? message)?.length ?? Infinity;
}

function overBudget({ id }: Pick<RpcRequest, 'id'>, { refusal }: Charge): string {
  return responseJson(id, { result: { ...toolError(refusal!).result, resultType: 'complete' } });
}

function answer(res: ServerResponse, json: string): undefined {
  new Reply(res).answer(json);
}
