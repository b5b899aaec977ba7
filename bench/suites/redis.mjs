import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import express from 'express';
import { RateLimiterRedis } from 'rate-limiter-flexible';
import { createResumableStreamContext } from 'resumable-stream';
import { createRegistry, floodGuard, idempotencyKey } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { IdempotencyManager, RedisIdempotencyStore } from 'steadykey';
import { createIdempotencyMiddleware } from 'steadykey/middleware';
import { startRedis } from '../rig/redis-server.mjs';

const limit = 1e9;
const windowMs = 600_000;
const TOKENS = 100;
const TOKEN_EVERY_MS = 20;

const timesLessAdded = (peer) => ({
  'times less added': (m) => (m[peer] - m.bare) / (m.sessionward - m.bare),
});

function casesFor(title, peer, contestants) {
  return [
    { title: `${title}, inside Redis`, measure: 'redis', lanes: 32, contestants },
    {
      title: `${title}, in all`,
      measure: 'total',
      lanes: 32,
      contestants: { bare: {}, ...contestants },
      ratios: timesLessAdded(peer),
    },
  ];
}

export const cases = [
  ...casesFor('Redis, first keyed write', 'steadykey', {
    sessionward: { guard: 'idempotencyKey', maxIdempotencyBytes: 2 ** 30 },
    'sessionward, full store': { guard: 'idempotencyKey', maxIdempotencyBytes: 2 ** 22 },
    steadykey: { guard: 'steadykey' },
  }),
  ...casesFor('Redis, flood decision', 'rate-limiter-flexible', {
    sessionward: { guard: 'floodGuard' },
    'rate-limiter-flexible': { guard: 'flexible' },
  }),
  {
    title: `Redis, a stream of ${TOKENS} tokens that another instance reads, in all`,
    measure: 'total',
    lanes: 100,
    contestants: {
      bare: { relay: 'bare' },
      sessionward: { relay: 'sessionward' },
      'resumable-stream': { relay: 'resumable' },
    },
    ratios: timesLessAdded('resumable-stream'),
  },
];

/** Each gives a function that carries tokens from one instance to `receive` on another. */
export const relays = {
  bare: () => async (_id, tokens, receive) => {
    for await (const token of tokens) receive(token);
  },

  async sessionward() {
    const client = await startRedis();
    const clients = [client, await client.duplicate().connect()];
    const stores = clients.map((each) => redisStore({ client: each }));
    return async (id, tokens, receive) => {
      const [here, there] = stores.map(({ logs }) => logs.at('principal:a', id, Date.now));
      const writer = here.open({ kind: 'bytes', maxBytes: 2 ** 20, ttlMs: 10_000 });
      await writer.flush();
      const reading = follow(there, receive);
      for await (const token of tokens) writer.append(token);
      await Promise.all([writer.end(), reading]);
    };
  },

  async resumable() {
    const client = await startRedis();
    const connect = () => client.duplicate().connect();
    const instance = async () =>
      createResumableStreamContext({
        waitUntil: null,
        publisher: await connect(),
        subscriber: await connect(),
      });
    const [here, there] = [await instance(), await instance()];
    return async (id, tokens, receive) => {
      const own = await here.createNewResumableStream(id, () => ReadableStream.from(tokens));
      const draining = own.pipeTo(new WritableStream());
      for await (const text of await there.resumeExistingStream(id)) receive(text);
      await draining;
    };
  },
};

async function follow(log, receive) {
  let wake;
  const unwatch = log.watch(() => wake());
  for (let cursor = 0; ;) {
    const woken = new Promise((resolve) => (wake = resolve));
    const { chunks, next, last, state } = await log.read(cursor);
    for (const chunk of chunks) receive(chunk.toString());
    cursor = next;
    if (next < last) continue;
    if (state !== 'open') return unwatch();
    await woken;
  }
}

async function streamsThrough(name) {
  const relay = await relays[name]();
  const token = 'data: {"type":"text-delta","id":"0","delta":" word"}\n\n';
  async function* tokens() {
    for (let count = 0; count < TOKENS; count += 1) yield sleep(TOKEN_EVERY_MS, token);
  }
  return async (serial) => {
    let received = 0;
    await relay(`stream-${serial}`, tokens(), (text) => (received += text.length));
    assert.equal(received, TOKENS * token.length);
  };
}

async function guardOf({ guard, ...sizes }) {
  if (!guard) return [];
  const client = await startRedis();
  if (guard === 'steadykey') {
    const store = new RedisIdempotencyStore(client);
    return createIdempotencyMiddleware(
      new IdempotencyManager(store, { defaultTtlSeconds: 86_400 }),
    );
  }
  if (guard === 'flexible') return flexible(client);
  const registry = createRegistry({ store: redisStore({ client, ...sizes }) });
  return guard === 'floodGuard'
    ? floodGuard({ registry, blockAfter: limit, windowMs })
    : idempotencyKey({ registry });
}

/** It counts one level only. */
function flexible(storeClient) {
  const options = { storeClient, useRedisPackage: true, points: limit, duration: windowMs / 1000 };
  const limiter = new RateLimiterRedis(options);
  return async (req, res, next) => {
    const { remainingPoints, msBeforeNext } = await limiter.consume(req.user.id);
    res.setHeader('RateLimit-Policy', `"agent";q=${limit};w=${windowMs / 1000}`);
    res.setHeader('RateLimit', `"agent";r=${remainingPoints};t=${Math.ceil(msBeforeNext / 1000)}`);
    next();
  };
}

export async function start(setup) {
  if (setup.relay) return { step: await streamsThrough(setup.relay) };
  const app = express().use(express.json(), (req, _res, next) => {
    req.user = { id: req.headers.authorization };
    next();
  });
  app.post('/prompts', await guardOf(setup), (_req, res) => res.status(202).json({ ok: true }));
  return { app };
}

export function drive(_setup, post) {
  return async (serial) => {
    const { text, headers } = await post(
      '/prompts',
      `{"prompt":"Run the tests, take ${serial}."}`,
      {
        authorization: `user-${serial % 50}`,
        'idempotency-key': `8e03978e-40d5-43e8-bc93-${serial}`,
      },
    );
    assert.equal(text, '{"ok":true}');
    assert.notEqual(headers['idempotent-replayed'], 'true');
  };
}
