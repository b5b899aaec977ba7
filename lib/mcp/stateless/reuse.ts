import { audienceOf, type Visit } from '../access/visit.js';
import { isCacheable } from '../answer-cache.js';
import type { CallContext } from '../call-context.js';
import { isList, jsonOf, responseJson, RpcCode, type RpcRequest } from '../protocol/messages.js';
import type { Refusal } from '../protocol/refusals.js';
import { Reply } from '../protocol/reply.js';
import { Envelope, STATELESS_VERSION, versionHeader } from '../protocol/versions.js';
import { extraOf } from '../server/request-info.js';
import { Transport } from '../server/transport.js';
import type { Services } from '../services.js';
import type { PooledServer, ServerPool, StatelessServer } from './pool.js';

const DISCOVER = 'server/discover';
const MAX_KEY_LENGTH = 8192;
const CLASSIFICATION = { era: 'modern', revision: STATELESS_VERSION } as const;

/** The parameter that each method mirrors in `Mcp-Name`. */
const NAMED_BY = new Map([
  ['tools/call', 'name'],
  ['prompts/get', 'name'],
  ['resources/read', 'uri'],
]);

const STATUSES = new Map<number | undefined, number>([
  [RpcCode.methodNotFound, 404],
  [RpcCode.missingClientCapability, 400],
]);

/**
 * Names the servers that may serve this request, if its headers plainly match its body. Anything
 * else is left to the SDK to judge. The key holds the envelope, which the SDK checks once for each
 * pooled server.
 */
export function poolKeyOf(visit: Visit, { method, params }: RpcRequest): string | undefined {
  const { headers } = visit.req;
  const meta = params?._meta;
  const parameter = NAMED_BY.get(method);
  const name = headers['mcp-name'] as string | undefined;
  const plain =
    meta?.[Envelope.version] === STATELESS_VERSION &&
    versionHeader(visit.req) === STATELESS_VERSION &&
    headers['mcp-method'] === method &&
    /^application\/json *(?:;|$)/i.test(headers['content-type'] ?? '') &&
    (parameter
      ? name !== undefined && name === params![parameter] && !name.startsWith('=?')
      : isList(method) || method === DISCOVER);
  const envelope = plain ? jsonOf(envelopeOf(meta)) : undefined;
  return envelope && envelope.length <= MAX_KEY_LENGTH ? audienceOf(visit) + envelope : undefined;
}

/**
 * Has the SDK bind a new server to the stateless era and to this client, by way of a discovery,
 * then moves it to our transport. Undefined if the SDK refuses the envelope.
 */
export async function prepare(
  { listChanged }: Services,
  pool: ServerPool,
  built: StatelessServer,
  { params }: RpcRequest,
  { key, generation }: Pick<PooledServer, 'key' | 'generation'>,
): Promise<PooledServer | undefined> {
  const headers = {
    'content-type': 'application/json',
    'mcp-protocol-version': STATELESS_VERSION,
    'mcp-method': DISCOVER,
  };
  const discovery = { _meta: envelopeOf(params!._meta!) };
  const body = { jsonrpc: '2.0', id: 0, method: DISCOVER, params: discovery };
  const response = await built.fetch(
    new Request('http://localhost/', { method: 'POST', headers }),
    body,
  );
  // By the time that its answer has been read, the SDK has let go of the server.
  await response.text();
  if (!response.ok) return undefined;

  const transport = new Transport(undefined, {
    send() {},
    listChanged,
    closed() {
      if (!pooled.handedOver) pool.discard(pooled, 'closed');
    },
  });
  const pooled: PooledServer = {
    ...built,
    key,
    generation,
    transport,
    mirroring: new Map(),
    returnedAt: 0,
    handedOver: false,
  };
  await built.server.connect(transport as never);
  return pooled;
}

/** Only the SDK can check a tool's `Mcp-Param-*` headers against its arguments. */
export function needsSdk({ server, mirroring }: PooledServer, request: RpcRequest): boolean {
  if (request.method !== 'tools/call') return false;
  const name = request.params!.name as string;
  const known = mirroring.get(name);
  if (known !== undefined) return known;
  const { toolInputSchemaJson } = server as { toolInputSchemaJson?: (name: string) => unknown };
  const schema = toolInputSchemaJson?.call(server, name);
  if (schema === undefined) return false;
  const mirrors = JSON.stringify(schema).includes('x-mcp-header');
  mirroring.set(name, mirrors);
  return mirrors;
}

/** Serves the request on our own transport, and resolves once the server is free again. */
export async function serveWithPooled(
  { cache }: Services,
  pool: ServerPool,
  pooled: PooledServer,
  { visit, request, context }: { visit: Visit; request: RpcRequest; context: CallContext },
): Promise<Refusal | undefined> {
  const { transport, generation, lease } = pooled;
  const { res, authInfo } = visit;
  const giveBack = () => {
    if (generation === cache!.generation && !lease.closed) pool.put(pooled);
    else pool.discard(pooled, 'replaced');
  };
  const refusal = await transport.checkScopes(request, authInfo);
  if (refusal || res.destroyed) {
    giveBack();
    return refusal;
  }

  const reply = new Reply(res);
  const extra = extraOf(visit, context);
  extra.classification = CLASSIFICATION;
  const cancel = () => transport.cancel(request.id, 'The client closed the connection.');
  res.on('close', cancel);
  return new Promise((resolve) => {
    transport.call(request, extra, {
      id: request.id,
      relate: (json) => reply.relate(json),
      settle(outcome) {
        res.off('close', cancel);
        if (outcome && isCacheable(request)) {
          cache!.keep(request.method + pooled.key, outcome, generation);
        }
        // A handler that ignores its abort signal is still running.
        if (outcome) giveBack();
        else pool.discard(pooled, 'finished');
        const status = STATUSES.get(outcome?.error?.code);
        reply.answer(outcome && responseJson(request.id, outcome), status);
        resolve(undefined);
      },
    });
    reply.wait();
  });
}

function envelopeOf(meta: Record<string, unknown>): Record<string, unknown> {
  const envelope: Record<string, unknown> = {};
  for (const key of Object.values(Envelope)) if (key in meta) envelope[key] = meta[key];
  return envelope;
}
