import { describe, expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { floodGuard, harnessGuard, idempotencyKey, memoryStore } from 'sessionward';
import { describeRedis, useRedis } from '../support/redis.js';
import { testLogin, testRegistry } from '../support/registry.js';

describe('on the memory store', () => {
  forgetsOn(async () => [memoryStore()].flatMap((store) => [store, store]));
});
describeRedis('from another instance on Redis', () => {
  const redis = useRedis();
  forgetsOn(async () => [await redis.store(), await redis.store()]);
});

function forgetsOn(openStores) {
  async function setUp() {
    const identify = (req) => ({ tenant: req.get('x-shop') });
    const [{ registry }, other] = (await openStores()).map((store) =>
      testRegistry({ store, identify }),
    );
    const gates = [{ name: 'plan', blocks: [{ kind: 'write' }] }];
    const app = express()
      .use(testLogin, harnessGuard({ registry, gates }), idempotencyKey({ registry }))
      .post('/plain', (_req, res) => res.end('whole'))
      .post('/streamed', (_req, res) => res.write('in ') && res.end('parts'));
    const post = (path, user, tenant) =>
      request(app).post(path).set({ 'X-Test-Login': user, 'X-Shop': tenant });
    const replays = async (...args) =>
      'idempotent-replayed' in
      (
        await post(...args)
          .set('Idempotency-Key', 'k')
          .expect(200)
      ).headers;
    /** Whether the user's two answers are replayed, and their gate is open. */
    const holds = async (...who) => [
      await replays('/plain', ...who),
      await replays('/streamed', ...who),
      (await post('/check', ...who).send({ session_id: 's', tool: 'Edit' })).body.allow,
    ];
    for (const [principal, tenant] of [
      ['ann', 'a'],
      ['ann', 'b'],
      ['bob', 'a'],
    ]) {
      await holds(principal, tenant);
      await registry.mark({ principal, tenant, session: 's' }, 'plan');
    }
    return { registry, holds, forget: (caller) => other.registry.forget(caller) };
  }

  test("forget drops one user's keys, streams and gates in every tenant, and no budget", async () => {
    const { registry, holds, forget } = await setUp();
    const { record } = floodGuard({ registry });
    await record({ principal: 'ann', session: 's' });
    await forget({ principal: 'ann' });
    expect([...(await holds('ann', 'a')), ...(await holds('ann', 'b'))]).not.toContain(true);
    expect(await holds('bob', 'a')).toEqual([true, true, true]);
    expect((await record({ principal: 'ann', session: 's' })).count).toBe(2);
  });

  test('given a tenant, it spares the others', async () => {
    const { holds, forget } = await setUp();
    await forget({ principal: 'ann', tenant: 'a' });
    expect(await holds('ann', 'a')).toEqual([false, false, false]);
    expect(await holds('ann', 'b')).toEqual([true, true, true]);
  });
}

test('a caller that names nobody is refused', async () => {
  await expect(testRegistry().registry.forget({ principal: undefined })).rejects.toThrow(
    'needs a user',
  );
});
