import { once } from 'node:events';
import { Cluster, Redis } from 'ioredis';
import { createClient, createCluster } from 'redis';

const host = '127.0.0.1';
const ignore = () => {};

/** Connects `'node-redis'` or `'ioredis'` to a server or a cluster from `redis-server.ts`. */
export async function connect(library, { port, nodes }, options = {}) {
  if (library === 'node-redis') {
    const client = nodes
      ? createCluster({ rootNodes: nodes.map(({ url }) => ({ url })), ...options })
      : createClient({ url: `redis://${host}:${port}`, ...options });
    await client.on('error', ignore).connect();
    return { client, disconnect: () => client.isOpen && client.destroy() };
  }
  const seeds = nodes?.map((node) => ({ host, port: node.port }));
  const client = seeds ? new Cluster(seeds, options) : new Redis({ host, port, ...options });
  client.on('error', ignore);
  if (!options.lazyConnect) await once(client, 'ready');
  return { client, disconnect: () => client.disconnect() };
}
