import { afterEach, beforeEach, describe, expect, jest, test } from '@jest/globals';
import { Redis } from 'ioredis';
import { redisStore } from 'sessionward/redis';
import { connect } from '../../support/redis-clients.js';
import { describeRedis, LIBRARIES, startCluster, startRedis, until } from '../../support/redis.js';

jest.setTimeout(90_000);

const ttlMs = 3_600_000;
const QUICK_SYNC = ['--repl-diskless-sync-delay', 0, '--repl-ping-replica-period', 1];
const hasSynced = async (replica) => /link_status:up/.test(await replica.command('INFO'));

describeRedis('a failover, with a client at its defaults,', () => {
  const cleanups = [];
  const closing = (thing) => (cleanups.push(() => thing.close()), thing);
  beforeEach(() => void jest.spyOn(process, 'emitWarning').mockImplementation(() => {}));
  afterEach(async () => {
    for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
    jest.restoreAllMocks();
  });

  async function open(client) {
    const store = closing(redisStore({ client }));
    const records = store.records('test', { maxEntries: 9999 });
    const heard = [];
    await store.subscribe('news', (message) => heard.push(message)).ready;
    return {
      write: (owner, key) => records.write(owner, key, { ttlMs }, 0),
      hears: (text) => until(() => store.publish('news', text).then(() => heard.includes(text))),
    };
  }

  describe('by Sentinel', () => {
    let master, replica, sentinel, app;
    const holds = async (server, key) => (await server.command('KEYS', `*"${key}"*`)).length > 0;

    beforeEach(async () => {
      master = closing(await startRedis({ options: QUICK_SYNC }));
      replica = closing(await startRedis({ options: ['--replicaof', '127.0.0.1', master.port] }));
      await until(() => hasSynced(replica));
      const settings = `sentinel monitor m 127.0.0.1 ${master.port} 1\nsentinel down-after-milliseconds m 3000\n`;
      sentinel = closing(await startRedis({ sentinel: settings }));
      await until(async () =>
        /link-status,ok/.test(await sentinel.command('SENTINEL', 'REPLICAS', 'm')),
      );
      const client = new Redis({
        sentinels: [{ host: '127.0.0.1', port: sentinel.port }],
        name: 'm',
      });
      cleanups.push(() => client.disconnect());
      app = await open(client.on('error', () => {}));
      await until(() => app.write('alice', 'before'));
    });

    test('is followed while the old master still takes writes', async () => {
      // Sentinel cannot demote this master, so only its announcement can move the store.
      await master.command('ACL', 'SETUSER', 'default', '-replicaof', '-slaveof');
      await until(() => sentinel.command('SENTINEL', 'FAILOVER', 'm'));
      await until(async () => (await replica.command('ROLE'))[0] === 'master');
      await until(() => app.write('alice', 'after').then(() => holds(replica, 'after')));
      expect((await master.command('ROLE'))[0]).toBe('master');
      await app.hears('after');
    });

    test('is followed when the old master hangs', async () => {
      master.freeze();
      await until(() => app.write('alice', 'after'));
      expect(await holds(replica, 'after')).toBe(true);
      await app.hears('after');
    });
  });

  test.each(LIBRARIES)(
    'in a Cluster is followed by %s when the old master hangs',
    async (library) => {
      const options = ['--cluster-node-timeout', 2000, ...QUICK_SYNC];
      const cluster = closing(await startCluster(options));
      const replica = closing(await startRedis({ cluster: true, options }));
      const [master] = cluster.nodes;
      for (const node of cluster.nodes)
        await node.command('CLUSTER', 'MEET', '127.0.0.1', replica.port, replica.busPort);
      const id = await master.command('CLUSTER', 'MYID');
      await until(() => replica.command('CLUSTER', 'REPLICATE', id));
      await until(() => hasSynced(replica));
      for (const node of cluster.nodes)
        await until(async () => /slave/.test(await node.command('CLUSTER', 'NODES')));

      const { client, disconnect } = await connect(library, cluster);
      cleanups.push(disconnect);
      const app = await open(client);
      const writeAll = (key) =>
        Promise.all(Array.from({ length: 40 }, (_, n) => app.write(`o${n}`, key)));
      await until(() => writeAll('before'));
      master.freeze();
      await until(() => writeAll('after'));
      expect((await replica.command('KEYS', '*"after"*')).length).toBeGreaterThan(0);
      await app.hears('after');
    },
  );
});
