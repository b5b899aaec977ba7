import { expect, test } from '@jest/globals';
import express from 'express';
import pinoHttp from 'pino-http';
import request from 'supertest';
import { createRegistry, floodGuard, harnessGuard, idempotencyKey } from 'sessionward';
import { testLogin, testRegistry } from '../support/registry.js';

test('a listener that throws or rejects breaks neither the call nor other listeners', async () => {
  const { registry, warnings } = testRegistry();
  const heard = [];
  registry
    .on('decision', () => JSON.parse('{'))
    .on('decision', () => Promise.reject(new Error('late')))
    .on('decision', ({ action }) => heard.push(action));

  const decision = await floodGuard({ registry, softCapAfter: 0 }).record({});
  expect(decision.softCapped).toBe(true);
  expect(heard).toEqual(['soft-cap']);
  expect(warnings).toEqual(['listener_failed']);
});

test('off removes a listener, and an unknown event name throws', async () => {
  const { registry } = testRegistry();
  const heard = [];
  const listener = (event) => heard.push(event);
  registry.on('decision', listener).off('decision', listener);
  await floodGuard({ registry, softCapAfter: 0 }).record({});
  expect(heard).toEqual([]);
  expect(() => registry.on('decisions', listener)).toThrow('only event is "decision"');
});

test('decisions and warnings reach req.log, with no credential', async () => {
  const { registry, warnings } = testRegistry();
  const lines = [];
  const logger = pinoHttp(
    { autoLogging: false, quietReqLogger: true },
    { write: (line) => lines.push(line) },
  );
  const app = express().use(logger, floodGuard({ registry, softCapAfter: 0 }));
  await request(app)
    .get('/')
    .set({ Authorization: 'Bearer secret', 'X-Forwarded-For': '192.0.2.1', 'X-Agent-Id': 'a' });

  expect(lines.map((line) => JSON.parse(line))).toMatchObject([
    { code: 'principal_not_found' },
    { code: 'untrusted_proxy' },
    { decision: { part: 'flood', action: 'soft-cap', agent: 'a' } },
  ]);
  expect(lines.join()).not.toMatch(/secret|credentials/);
  expect(warnings).toEqual([]);
});

test("endSession drops that session's agent counters and no others", async () => {
  const { registry } = testRegistry();
  const { record } = floodGuard({ registry });
  const callers = [
    { principal: 'ann', session: 's', agent: 'a' },
    { address: '192.0.2.1', session: 's' },
    { principal: 'ann', session: 's2', agent: 'a' },
    { principal: 'bob', session: 's', agent: 'a' },
  ];
  const counts = async () => (await Promise.all(callers.map(record))).map(({ count }) => count);
  await counts();

  await registry.endSession({ principal: 'ann', session: 's' });
  expect(await counts()).toEqual([1, 2, 2, 2]);
  await registry.endSession({ session: 's' });
  expect(await counts()).toEqual([2, 1, 3, 3]);
  await expect(registry.endSession({ principal: 'ann' })).rejects.toThrow('needs a session');
});

test('snapshot counts what is live, and reset empties it', async () => {
  const { registry, clock } = testRegistry();
  const { record } = floodGuard({ registry });
  await record({ principal: 'ann' });
  clock.advance(60_000);
  await record({ principal: 'bob' });
  expect((await registry.snapshot()).flood.entries).toBe(2);

  await registry.reset();
  expect((await registry.snapshot()).flood).toEqual({ entries: 0, bytes: 0 });
  expect((await record({ principal: 'bob' })).count).toBe(1);
});

test('close is safe to call twice', async () => {
  const registry = createRegistry();
  await registry.close();
  await expect(registry.close()).resolves.toBeUndefined();
});

test('a store that is not one is refused at start-up', () => {
  expect(() => createRegistry({ store: new Map() })).toThrow(/option "store".*memoryStore\(\)/);
});

test('while it closes, hooks are answered, and marks and settlements count', async () => {
  const { registry } = testRegistry();
  const ann = { principal: 'ann', session: 's' };
  const flood = floodGuard({ registry, cost: 10 });
  const hooks = harnessGuard({ registry, gates: [{ name: 'plan', blocks: [{ kind: 'write' }] }] });
  const app = express().use(testLogin, hooks);
  const edit = () =>
    request(app)
      .post('/check')
      .set({ 'X-Test-Login': 'ann', Connection: 'keep-alive' })
      .send({ session_id: 's', tool: 'Edit' })
      .expect(200);
  const { settle } = await flood.record(ann);

  let closing!: Promise<void>;
  await idempotencyKey({ registry }).run(ann, 'k', {}, async () => {
    closing = registry.close();
    await Promise.all([registry.mark(ann, 'plan'), settle(3)]);
    expect((await edit().expect('Connection', 'keep-alive')).body.allow).toBe(true);
  });
  await closing;
  expect((await flood.peek(ann)).used).toBe(3);
  await edit().expect('Connection', 'close');
});
