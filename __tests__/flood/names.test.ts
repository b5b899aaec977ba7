import { expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { floodGuard, memoryStore } from 'sessionward';
import { testRegistry } from '../support/registry.js';

const DAY_MS = 86_400_000;
const ann = { principal: 'ann' };

/** One release of an app, on a store that outlives it. Gives a way to count with each guard. */
function release(store, ...guards) {
  const { registry } = testRegistry({ store });
  return guards
    .map((options) => floodGuard({ registry, ...options }))
    .map((guard) => async () => (await guard.record(ann)).count);
}

test('a guard that is added above another takes over nothing of its count', async () => {
  const store = memoryStore();
  const [before] = release(store, { windowMs: DAY_MS });
  await before();
  const [burst, daily] = release(store, { windowMs: 1000 }, { windowMs: DAY_MS });
  expect([await burst(), await daily()]).toEqual([1, 2]);
});

test('editing a limit keeps what was spent, and guards of one window go by order', async () => {
  const store = memoryStore();
  const [first, second] = release(store, { blockAfter: 10 }, { blockAfter: 20 });
  for (const count of [first, first, second]) await count();
  const [edited, other] = release(store, { blockAfter: 20 }, { blockAfter: 5 });
  expect([await edited(), await other()]).toEqual([3, 2]);
});

test('a named guard that is made for each request limits', async () => {
  const { registry, warnings } = testRegistry();
  const app = express()
    .use((req, res, next) => floodGuard({ registry, name: 'plan', blockAfter: 2 })(req, res, next))
    .use((_req, res) => res.end());
  for (const status of [200, 200, 429]) await request(app).get('/').expect(status);
  expect(warnings).toEqual([]);
});

test('unnamed guards that are made for each request get a warning', () => {
  const { registry, warnings } = testRegistry();
  for (let made = 0; made < 200; made += 1) floodGuard({ registry });
  expect(warnings).toEqual([]);
  floodGuard({ registry });
  expect(warnings).toEqual(['flood_guard_unnamed']);
});

test('two guards of one name charge a request once, and each applies its own limit', async () => {
  const { registry } = testRegistry();
  const app = express()
    .use(floodGuard({ registry, name: 'plan', blockAfter: 10 }))
    .use(floodGuard({ registry, name: 'plan', blockAfter: 2 }), (_req, res) => res.end());
  for (const status of [200, 200, 429]) await request(app).get('/').expect(status);
});

test("a second guard's headers carry its name and nothing more", async () => {
  const { registry } = testRegistry();
  const [first, search] = [{}, { name: 'search' }].map((options) =>
    floodGuard({ registry, principalLimit: false, ...options }),
  );
  await request(express().use(first, search, (_req, res) => res.end()))
    .get('/')
    .expect('RateLimit-Policy', '"agent";q=120;w=60, "search-agent";q=120;w=60');
});

test('a tenant, claimed or named, buys no other budget', async () => {
  const { registry } = testRegistry({
    identify: (req) => ({ ...ann, tenant: req.get('x-named') }),
  });
  const app = express().use(floodGuard({ registry, blockAfter: 1 }), (_req, res) => res.end());
  await request(app).get('/').expect(200);
  await request(app).get('/').set({ Host: 'other.test', 'X-Org-Id': 'other' }).expect(429);
  await request(app).get('/').set({ 'X-Named': 'other' }).expect(429);
});
