import { once } from 'node:events';
import { expect, jest, test } from '@jest/globals';
import { describeRedis, until, useRedis } from '../../../support/redis.js';
import { serveOn, USERS } from './app.js';
import { restore } from './dump.js';
import fixture from './fixtures/version-1.json';

const running = fixture.keys.find(({ values }) => values.includes('"running"'));

describeRedis('while format 1 is rolled over', () => {
  const redis = useRedis();

  async function withApp(work) {
    jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
    const admin = await redis.client('ioredis');
    await restore(admin, fixture);
    const app = await serveOn(await redis.client(), 'this release');
    try {
      await work(app.as(USERS.ann), admin);
    } finally {
      await app.close();
      jest.restoreAllMocks();
    }
  }

  test('a write that an old instance finishes is replayed, and does not run again', () =>
    withApp(async (ann, admin) => {
      const retry = () => ann.prompt('never', { answer: 'never' });
      expect((await retry()).body.code).toBe('idempotency_in_progress');
      const answer = {
        state: '"done"',
        upload: '""',
        head: JSON.stringify('[201,"",[]]'),
        body: 'bold',
      };
      await admin.hset(
        running.key,
        Object.entries(answer).flatMap(([name, value]) => [`"${name}"`, value]),
      );
      const replay = await until(async () => {
        const response = await retry().buffer();
        return response.status !== 409 && response;
      });
      expect([replay.status, replay.text]).toEqual([201, 'old']);
    }));

  test('a write that an old instance gives up is free to run', () =>
    withApp(async (ann, admin) => {
      await admin.pexpire(running.key, 3_600_000);
      expect((await ann.prompt('never', { text: 'other' })).status).toBe(422);
      await admin.del(running.key);
      await until(async () => (await ann.prompt('never', { text: 'other' })).status === 201);
    }));

  test('what has been copied stays for the old instances', () =>
    withApp(async (ann, admin) => {
      await ann.prompt('key', { text: 'héllo' }).expect(201);
      const records = fixture.keys.filter(
        ({ key, ttlMs }) => key.includes(':record:') && ttlMs > 60_000,
      );
      expect(await admin.exists(records.map(({ key }) => key))).toBe(records.length);
    }));

  test('once no key of format 1 is left, no request asks for one', () =>
    withApp(async (ann, admin) => {
      const useEachPart = async () => {
        await ann.prompt('key', {}).expect(201);
        await ann.search('agent').expect(200);
        await ann.hook('check', { tool: 'Read' });
        await ann.call({ path: '/mcp', id: 'x'.repeat(32) }, 'whoami');
      };
      await ann.search('agent');
      await admin.flushall();
      const later = performance.now() + 60_000;
      const clock = jest.spyOn(performance, 'now').mockReturnValueOnce(later);
      await useEachPart();
      clock.mockRestore();

      const monitor = await admin.monitor();
      const commands = [];
      monitor.on('monitor', (_time, args) => commands.push(args.join(' ')));
      await useEachPart();
      await admin.echo('the end');
      while (!commands.includes('echo the end')) await once(monitor, 'monitor');
      monitor.disconnect();
      expect(commands.filter((command) => command.includes(':v2:'))).not.toEqual([]);
      expect(commands.filter((command) => command.includes(':v1:'))).toEqual([]);
    }));
});
