type Method = (...args: never[]) => unknown;

/** A client or cluster from `redis` 5 or later, or from `ioredis` 5 or later. */
export type RedisClient = { duplicate: Method } & ({ evalSha: Method } | { evalsha: Method });

export type Argument = string | Buffer;

/** What the store needs of either library. Replies hold Buffers, never strings. */
export interface Driver {
  readonly isCluster: boolean;
  /** Redis keeps keys apart by database, but not channels. */
  readonly database: number;
  evalSha(sha: string, keys: string[], args: Argument[]): Promise<unknown>;
  eval(source: string, keys: string[], args: Argument[]): Promise<unknown>;
  /** The node of a Cluster that serves this slot, as far as the client knows. */
  addressOf(slot: number): string | undefined;
  /** Opens a connection of our own. */
  listen(onMessage: (channel: string, message: string) => void): Listening;
}

export interface Listening {
  subscribe(channels: string[]): Promise<unknown>;
  unsubscribe(channels: string[]): Promise<unknown>;
  close(): void;
}

type NodeRedisEval = (
  script: string,
  options: { keys: string[]; arguments: Argument[] },
) => Promise<unknown>;

interface NodeRedis {
  masters?: unknown;
  slots?: ({ master: { address: string } } | undefined)[];
  options?: { database?: number };
  isOpen: boolean;
  withTypeMapping(mapping: object): { evalSha: NodeRedisEval; eval: NodeRedisEval };
  duplicate(overrides: object): NodeRedis;
  on(event: 'error', listener: () => void): unknown;
  connect(): Promise<unknown>;
  subscribe(
    channels: string[],
    listener: (message: string, channel: string) => void,
  ): Promise<unknown>;
  unsubscribe(channels: string[]): Promise<unknown>;
  destroy(): unknown;
}

type IoRedisEval = (script: string, keyCount: number, rest: Argument[]) => Promise<unknown>;

interface IoRedis {
  isCluster: boolean;
  options: { db?: number };
  slots?: (string[] | undefined)[];
  evalshaBuffer: IoRedisEval;
  evalBuffer: IoRedisEval;
  duplicate(...overrides: object[]): IoRedis;
  on(event: 'error' | 'message', listener: (channel: string, message: string) => void): unknown;
  subscribe(...channels: string[]): Promise<unknown>;
  unsubscribe(...channels: string[]): Promise<unknown>;
  disconnect(): void;
}

/** The byte that starts a bulk string in RESP, by which node-redis names that type. */
const BULK_STRING = 36;

export function isRedisClient(client: unknown): client is RedisClient {
  const methods = client as Partial<NodeRedis & IoRedis> | null | undefined;
  return Boolean(methods?.duplicate && (methods.withTypeMapping ?? methods.evalshaBuffer));
}

export function driverFor(client: RedisClient): Driver {
  return 'evalshaBuffer' in client
    ? ioRedisDriver(client as unknown as IoRedis)
    : nodeRedisDriver(client as unknown as NodeRedis);
}

function nodeRedisDriver(client: NodeRedis): Driver {
  const binary = client.withTypeMapping({ [BULK_STRING]: Buffer });
  return {
    isCluster: 'masters' in client,
    database: client.options?.database ?? 0,
    evalSha: (sha, keys, args) => binary.evalSha(sha, { keys, arguments: args }),
    eval: (source, keys, args) => binary.eval(source, { keys, arguments: args }),
    addressOf: (slot) => client.slots?.[slot]?.master.address,
    listen(onMessage) {
      const connection = client.duplicate({ clientSideCache: undefined });
      connection.on('error', leaveToHeartbeat);
      const connected = connection.connect();
      const listener = (message: string, channel: string) => onMessage(channel, message);
      return {
        subscribe: (channels) => connected.then(() => connection.subscribe(channels, listener)),
        unsubscribe: (channels) => connection.unsubscribe(channels),
        close() {
          if (connection.isOpen) connection.destroy();
        },
      };
    },
  };
}

function ioRedisDriver(client: IoRedis): Driver {
  return {
    isCluster: client.isCluster,
    database: client.options.db ?? 0,
    evalSha: (sha, keys, args) => client.evalshaBuffer(sha, keys.length, [...keys, ...args]),
    eval: (source, keys, args) => client.evalBuffer(source, keys.length, [...keys, ...args]),
    addressOf: (slot) => client.slots?.[slot]?.[0],
    listen(onMessage) {
      const queued = { enableOfflineQueue: true };
      const connection = client.isCluster ? client.duplicate([], queued) : client.duplicate(queued);
      connection.on('error', leaveToHeartbeat);
      connection.on('message', onMessage);
      return {
        subscribe: (channels) => connection.subscribe(...channels),
        unsubscribe: (channels) => connection.unsubscribe(...channels),
        close: () => connection.disconnect(),
      };
    },
  };
}

/** An error event with no listener would end the process. */
function leaveToHeartbeat(): void {}
