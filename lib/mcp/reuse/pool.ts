import type { Refusal } from '../../refusal.js';
import { extraOf } from '../call-context.js';
import type { Charge } from '../charge.js';
import type { McpSettings } from '../options.js';
import {
  Envelope,
  isList,
  isListChange,
  jsonOf,
  responseJson,
  RpcCode,
  type RpcRequest,
  STATELESS_VERSION,
} from '../protocol.js';
import { Reply } from '../reply.js';
import type { McpCloseReason } from '../server.js';
import type { StatelessServer } from '../stateless/sdk.js';
import { Transport } from '../transport.js';
import type { Visit } from '../visit.js';
import type { Reuse, Stamp } from './reuse.js';

const DISCOVER = 'server/discover';
const MAX_ENVELOPE_LENGTH = 8192;
const CLASSIFICATION = { era: 'modern', revision: STATELESS_VERSION } as const;

const CALLS = new Set(['tools/call', 'prompts/get', 'resources/read', DISCOVER]);

const STATUSES = new Map<number | undefined, number>([
  [RpcCode.methodNotFound, 404],
  [RpcCode.missingClientCapability, 400],
]);

/** Names the servers that may serve a stateless request. The SDK checks the envelope once for each. */
export interface Ticket {
  stamp: Stamp;
  envelope: string;
}

export interface PooledServer extends StatelessServer, Ticket {
  transport: Transport;
  /** For each tool that has been called, whether its arguments are mirrored in headers. */
  mirroring: Map<string, boolean>;
  returnedAt: number;
  /** It has left our transport for the SDK's, and will not be pooled again. */
  handedOver: boolean;
}

/** Reusable servers that wait for their next stateless request. Each is lent to one at a time. */
export class ServerPool {
  readonly #alike = new Map<string, PooledServer[]>();
  /** In the order in which they came back. */
  readonly #all = new Set<PooledServer>();

  constructor(
    private readonly settings: McpSettings,
    private readonly reuse: Reuse,
  ) {}

  /** For a request whose headers plainly match its body. Not every method gets one. */
  ticketFor(visit: Visit, { method, params }: RpcRequest): Ticket | undefined {
    const envelope = (CALLS.has(method) || isList(method)) && jsonOf(envelopeOf(params!._meta!));
    if (!envelope || envelope.length > MAX_ENVELOPE_LENGTH) return undefined;
    return { stamp: this.reuse.stampOf(visit), envelope };
  }

  take(ticket: Ticket): PooledServer | undefined {
    const pooled = this.#alike.get(keyOf(ticket))?.at(-1);
    if (pooled) this.#remove(pooled);
    return pooled;
  }

  /**
   * Has the SDK bind a new server to the stateless era and to this client, by way of a discovery,
   * then moves it to our transport. Undefined if the SDK refuses the envelope.
   */
  async adopt(built: StatelessServer, ticket: Ticket): Promise<PooledServer | undefined> {
    const headers = {
      'content-type': 'application/json',
      'mcp-protocol-version': STATELESS_VERSION,
      'mcp-method': DISCOVER,
    };
    const params = { _meta: JSON.parse(ticket.envelope) as unknown };
    const request = new Request('http://localhost/', { method: 'POST', headers });
    const response = await built.fetch(request, {
      jsonrpc: '2.0',
      id: 0,
      method: DISCOVER,
      params,
    });
    // By the time that its answer has been read, the SDK has let go of the server.
    await response.text();
    if (!response.ok) return undefined;

    const transport = new Transport(undefined, {
      send() {},
      see: (message) => isListChange(message) && this.reuse.listChanged(),
      closed: () => pooled.handedOver || this.#discard(pooled, 'closed'),
    });
    const fresh = { transport, mirroring: new Map(), returnedAt: 0, handedOver: false };
    const pooled: PooledServer = { ...built, ...ticket, ...fresh };
    await built.server.connect(transport as never);
    return pooled;
  }

  /** Only the SDK can check a tool's `Mcp-Param-*` headers against its arguments. */
  needsSdk({ server, checksParams, mirroring }: PooledServer, request: RpcRequest): boolean {
    if (request.method !== 'tools/call' || !checksParams) return false;
    const name = request.params!.name as string;
    const known = mirroring.get(name);
    if (known !== undefined) return known;
    // The SDK does not promise this method. Without it, every call goes the slower way.
    const { toolInputSchemaJson } = server as { toolInputSchemaJson?: (name: string) => unknown };
    const schema = toolInputSchemaJson?.call(server, name) as { type?: unknown } | undefined;
    if (schema?.type !== 'object') return true;
    const mirrors = JSON.stringify(schema).includes('x-mcp-header');
    mirroring.set(name, mirrors);
    return mirrors;
  }

  async handOver(pooled: PooledServer): Promise<void> {
    pooled.handedOver = true;
    await pooled.transport.close();
  }

  /** Serves the request on our own transport, and resolves once the server is free again. */
  async serve(
    pooled: PooledServer,
    visit: Visit,
    request: RpcRequest,
    charge: Charge,
  ): Promise<Refusal | undefined> {
    const { transport, stamp, envelope } = pooled;
    const { res, authInfo } = visit;
    const refusal = await transport.checkScopes(request, authInfo);
    if (refusal || res.destroyed) {
      this.#giveBack(pooled);
      return refusal;
    }

    const reply = new Reply(res);
    const extra = extraOf(visit, charge.context);
    extra.classification = CLASSIFICATION;
    const cancel = () => transport.cancel(request.id, 'The client closed the connection.');
    res.on('close', cancel);
    return new Promise((resolve) => {
      transport.call(request, extra, {
        id: request.id,
        relate: (json) => reply.relate(json),
        settle: (answer) => {
          res.off('close', cancel);
          if (answer) this.reuse.keep(stamp, envelope, request, answer);
          if (answer?.result?.resultType === 'input_required') charge.expectAnotherRound();
          // A handler that ignores its abort signal is still running.
          if (answer) this.#giveBack(pooled);
          else this.#discard(pooled, 'finished');
          reply.answer(
            answer && responseJson(request.id, answer),
            STATUSES.get(answer?.error?.code),
          );
          resolve(undefined);
        },
      });
      reply.wait();
    });
  }

  /** Discards the servers that were last used at or before the given time. */
  discardUpTo(time: number, reason: McpCloseReason): void {
    for (const pooled of this.#all) {
      if (pooled.returnedAt > time) return;
      this.#discard(pooled, reason);
    }
  }

  discardOwner(owner: string): void {
    for (const pooled of this.#all)
      if (pooled.stamp.owner === owner) this.#discard(pooled, 'forgotten');
  }

  #giveBack(pooled: PooledServer): void {
    const { core, maxSessions } = this.settings;
    const stale = pooled.build.closed || !this.reuse.isCurrent(pooled.stamp);
    if (stale) return this.#discard(pooled, 'replaced');
    pooled.returnedAt = core.now();
    const key = keyOf(pooled);
    const alike = this.#alike.get(key);
    if (alike) alike.push(pooled);
    else this.#alike.set(key, [pooled]);
    this.#all.add(pooled);
    if (this.#all.size <= maxSessions) return;
    const [oldest] = this.#all;
    this.#discard(oldest!, 'evicted');
  }

  #discard(pooled: PooledServer, reason: McpCloseReason): void {
    this.#remove(pooled);
    void pooled.build.close(reason);
  }

  #remove(pooled: PooledServer): void {
    if (!this.#all.delete(pooled)) return;
    const key = keyOf(pooled);
    const alike = this.#alike.get(key)!;
    alike.splice(alike.lastIndexOf(pooled), 1);
    if (alike.length === 0) this.#alike.delete(key);
  }
}

function keyOf({ stamp, envelope }: Ticket): string {
  return stamp.key + envelope;
}

function envelopeOf(meta: Record<string, unknown>): Record<string, unknown> {
  const envelope: Record<string, unknown> = {};
  for (const key of Object.values(Envelope)) if (key in meta) envelope[key] = meta[key];
  return envelope;
}
