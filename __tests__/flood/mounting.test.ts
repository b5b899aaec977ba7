import { describe, expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { defaultRegistry, floodGuard, harnessGuard } from 'sessionward';
import { testRegistry } from '../support/registry.js';

const showDecision = (req, res) => res.json(req.flood ?? null);

function guarded(options, trustProxy = false) {
  const context = testRegistry();
  const guard = floodGuard({ registry: context.registry, ...options });
  const app = express().set('trust proxy', trustProxy).use(guard, showDecision);
  const count = async (headers = {}) => (await request(app).get('/').set(headers)).body.count;
  return { ...context, app, count };
}

test('works with no options, on the default registry', async () => {
  await request(express().use(floodGuard(), showDecision)).get('/').expect(200);
  expect((await defaultRegistry.snapshot()).flood.entries).toBe(2);
});

test('one guard on several routes shares a budget, and two unnamed ones never do', async () => {
  const { registry } = testRegistry();
  const shared = floodGuard({ registry, blockAfter: 1 });
  const app = express()
    .get(['/a', '/b'], shared, showDecision)
    .get('/c', floodGuard({ registry, blockAfter: 1 }), showDecision);
  await request(app).get('/a').expect(200);
  await request(app).get('/b').expect(429);
  await request(app).get('/c').expect(200);
});

test('a request that passes one guard twice is charged once', async () => {
  const guard = floodGuard({ registry: testRegistry().registry, blockAfter: 1 });
  const app = express().use(guard).get('/', guard, showDecision);
  expect((await request(app).get('/')).body.count).toBe(1);
});

describe('a guard in front of a router that also holds it', () => {
  function setUp(limits, hookOptions) {
    const { registry } = testRegistry();
    const flood = floodGuard({ registry, ...limits });
    const app = express()
      .use(flood, harnessGuard({ registry, flood, ...hookOptions }))
      .get('/search', showDecision);
    const allows = async (agent_id, token = 'ann') => {
      const check = request(app).post('/check').auth(token, { type: 'bearer' });
      return (await check.send({ session_id: 's', tool: 'Read', agent_id }).expect(200)).body.allow;
    };
    return { app, allows };
  }

  test('charges each call once, and leaves the refusing to the router', async () => {
    const { allows } = setUp({ blockAfter: 2, principalLimit: 2 });
    expect([await allows(), await allows(), await allows()]).toEqual([true, true, false]);
  });

  test('stops a looping subagent, and not its sibling', async () => {
    const { allows } = setUp({ blockAfter: 2 });
    const answers = [];
    for (const agent of ['loop', 'loop', 'loop', 'calm']) answers.push(await allows(agent));
    expect(answers).toEqual([true, true, false, true]);
  });

  test("does not charge one token's user for another's calls", async () => {
    const verifyToken = (principal) => ({ principal });
    const { allows } = setUp({ blockAfter: 1, principalLimit: 1 }, { verifyToken });
    const answers = [await allows('a', 'ann'), await allows('a', 'ann'), await allows('a', 'bob')];
    expect(answers).toEqual([true, false, true]);
  });

  test('still guards the other routes, whose refusals do not reach the router', async () => {
    const { app, allows } = setUp({ blockAfter: 1 });
    expect(await allows('first')).toBe(true);
    await request(app).get('/search').expect(200);
    await request(app).get('/search').expect(429);
    expect(await allows('second')).toBe(true);
  });
});

test('two guards on one route both show in the headers, and the soft cap stands', async () => {
  const { registry } = testRegistry();
  const strict = floodGuard({ registry, softCapAfter: 0, principalLimit: false });
  const lax = floodGuard({ registry, blockAfter: 500, principalLimit: false });
  const { body } = await request(express().use(strict, lax, showDecision))
    .get('/')
    .expect('RateLimit-Policy', '"agent";q=120;w=60, "flood-2-agent";q=500;w=60');
  expect(body.softCapped).toBe(true);
});

test('CORS preflights are free, and other OPTIONS requests are not', async () => {
  const { app, count } = guarded();
  await request(app).options('/').set('Access-Control-Request-Method', 'POST');
  await request(app).options('/');
  expect(await count()).toBe(2);
});

test.each([
  ['header', { header: 'X-Worker' }],
  ['key', { key: (req) => req.get('x-worker') }],
  ['an async key', { key: async (req) => req.get('x-worker') }],
])('%s replaces the agent level and keeps the ceiling', async (_, options) => {
  const { app, count } = guarded({ ...options, principalLimit: 3 });
  expect(await count({ 'X-Worker': 'w', 'X-Agent-Id': 'a' })).toBe(1);
  expect(await count({ 'X-Worker': 'w', 'X-Session-Id': 's' })).toBe(2);
  expect(await count()).toBe(1);
  await request(app).get('/').set('X-Worker', 'new').expect(429);
});

test('skip lets a request through uncharged, and may be async', async () => {
  const { app, count } = guarded({ skip: async (req) => req.path === '/healthz' });
  await request(app).get('/healthz').expect(200, 'null');
  expect(await count()).toBe(1);
});

test('onBlocked answers in place of the 429, and its failure reaches Express', async () => {
  const { app } = guarded({
    blockAfter: 1,
    onBlocked: async (req, res) => {
      if (req.flood.count > 2) throw new Error('broken');
      res.status(503).json(req.flood.blocked);
    },
  });
  await request(app).get('/');
  await request(app).get('/').expect(503, 'true').expect('Retry-After', '60');
  await request(app).get('/').expect(500);
});

describe('addresses', () => {
  test.each([
    ['one IPv6 prefix', '2001:db8:0:1::1', '2001:DB8:0:2::ffff'],
    ['a mapped IPv4 address', '192.0.2.1', '::ffff:192.0.2.1'],
    ['two ports', '192.0.2.1:5000', '192.0.2.1:5001'],
    ['a bracketed address with a port', '[2001:db8::1]:443', '2001:db8::2'],
    ['text that is no address', 'one', 'two'],
    ['an invented first hop', '198.51.100.1, 192.0.2.1', '198.51.100.2, 192.0.2.1'],
  ])('%s counts as one client', async (_, first, second) => {
    const { count, warnings } = guarded({}, 1);
    await count({ 'X-Forwarded-For': first });
    expect(await count({ 'X-Forwarded-For': second })).toBe(2);
    expect(await count({ 'X-Forwarded-For': '203.0.113.9' })).toBe(1);
    expect(warnings).toEqual([]);
  });

  test('an untrusted proxy counts as the client, with one warning', async () => {
    const { count, warnings } = guarded();
    await count({ 'X-Forwarded-For': '192.0.2.1' });
    expect(await count({ 'X-Forwarded-For': '192.0.2.2' })).toBe(2);
    expect(warnings).toEqual(['untrusted_proxy']);
  });

  test('invented credentials buy no new budget', async () => {
    const { count } = guarded();
    await count({ Authorization: 'Bearer one' });
    expect(await count({ Authorization: 'Bearer two' })).toBe(2);
  });
});

test.each([
  [{ blockAfter: 0 }, /floodGuard: option "blockAfter"/],
  [{ limit: 5 }, /"limit".*The options are .*blockAfter/],
  [{ softCapAfter: 200 }, /"softCapAfter" must be at most "blockAfter" \(120\)/],
  [{ header: 'a', key: () => 'a' }, /"header" or "key", not both/],
  [{ registry: {} }, /option "registry": expected the result of createRegistry/],
])('refuses the options %j at start-up', (options, message) => {
  expect(() => floodGuard(options)).toThrow(message);
});

test('says so when the factory is mounted in place of its result', async () => {
  const { text } = await request(express().use(floodGuard)).get('/').expect(500);
  expect(text).toContain('mount floodGuard(), with the parentheses');
});
