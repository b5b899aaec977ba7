import type { McpSettings } from '../options.js';
import { Envelope, isList, jsonOf, type RpcRequest } from '../protocol.js';
import type { McpCloseReason } from '../server.js';
import type { StatelessServer } from '../stateless/sdk.js';
import type { Visit } from '../visit.js';
import type { Reuse, Stamp } from './reuse.js';

const MAX_ENVELOPE_LENGTH = 8192;
const ENVELOPE_KEYS = Object.values(Envelope);
const CALLS = new Set(['tools/call', 'prompts/get', 'resources/read', 'server/discover']);

/** Names the servers that may serve a stateless request. The SDK checks the envelope once for each. */
export interface Ticket {
  request: RpcRequest;
  stamp: Stamp;
  envelope: string;
  key: string;
}

interface Place {
  key: string;
  owner: string;
  since: number;
}

/** Whether a tool's schema mirrors any of its arguments in headers. */
const mirroring = new WeakMap<object, boolean>();

/** Reusable servers that wait for their next stateless request. Each is lent to one at a time. */
export class ServerPool {
  readonly #alike = new Map<string, StatelessServer[]>();
  /** In the order in which they came back. */
  readonly #all = new Map<StatelessServer, Place>();

  constructor(
    private readonly settings: McpSettings,
    private readonly reuse: Reuse,
  ) {}

  /** For a request whose headers plainly match its body. Not every method gets one. */
  ticketFor(visit: Visit, request: RpcRequest): Ticket | undefined {
    const { method, params } = request;
    const envelope = (CALLS.has(method) || isList(method)) && jsonOf(envelopeOf(params!._meta!));
    if (!envelope || envelope.length > MAX_ENVELOPE_LENGTH) return undefined;
    const stamp = this.reuse.stampOf(visit);
    return { request, stamp, envelope, key: stamp.key + envelope };
  }

  take(ticket: Ticket): StatelessServer | undefined {
    const pooled = this.#alike.get(ticket.key)?.at(-1);
    if (!pooled || needsSdk(pooled, ticket.request)) return undefined;
    this.#remove(pooled);
    // It may have closed itself while it waited.
    return pooled.build.closed ? this.take(ticket) : pooled;
  }

  giveBack(server: StatelessServer, { request, stamp, key }: Ticket): void {
    const { core, maxSessions } = this.settings;
    if (!this.reuse.isCurrent(stamp)) return this.#discard(server, 'replaced');
    // Each such call gets a new server, and those must not fill the pool.
    if (server.build.closed || needsSdk(server, request)) return this.#discard(server, 'finished');
    const alike = this.#alike.get(key);
    if (alike) alike.push(server);
    else this.#alike.set(key, [server]);
    this.#all.set(server, { key, owner: stamp.owner, since: core.now() });
    if (this.#all.size <= maxSessions) return;
    const [oldest] = this.#all.keys();
    this.#discard(oldest!, 'evicted');
  }

  /** Discards the servers that were last used at or before the given time. */
  discardUpTo(time: number, reason: McpCloseReason): void {
    for (const [server, { since }] of this.#all) {
      if (since > time) return;
      this.#discard(server, reason);
    }
  }

  discardOwner(owner: string): void {
    for (const [server, place] of this.#all) {
      if (place.owner === owner) this.#discard(server, 'forgotten');
    }
  }

  #discard(server: StatelessServer, reason: McpCloseReason): void {
    this.#remove(server);
    void server.build.close(reason);
  }

  #remove(server: StatelessServer): void {
    const key = this.#all.get(server)?.key;
    if (key === undefined) return;
    this.#all.delete(server);
    const alike = this.#alike.get(key)!;
    if (alike.length === 1) this.#alike.delete(key);
    else alike.splice(alike.lastIndexOf(server), 1);
  }
}

/**
 * Only the SDK can check a tool's `Mcp-Param-*` headers against its arguments, and only with a new
 * server. It does so for an `McpServer`, and not for a bare `Server`.
 */
function needsSdk({ server, copy }: StatelessServer, { method, params }: RpcRequest): boolean {
  if (method !== 'tools/call' || !(server instanceof copy.McpServer)) return false;
  // The SDK does not promise this method. Without it, every call gets a new server.
  const schema = server.toolInputSchemaJson?.(params!.name as string);
  if (schema?.type !== 'object') return true;
  if (!mirroring.has(schema)) {
    mirroring.set(schema, JSON.stringify(schema).includes('x-mcp-header'));
  }
  return mirroring.get(schema)!;
}

function envelopeOf(meta: Record<string, unknown>): unknown[] {
  // An absent key must differ from one that is null, which the SDK refuses.
  return ENVELOPE_KEYS.map((key) => (key in meta ? [meta[key]] : 0));
}
