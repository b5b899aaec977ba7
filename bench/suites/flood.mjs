import assert from 'node:assert/strict';
import express from 'express';
import { MemoryStore, rateLimit } from 'express-rate-limit';
import { RedisStore } from 'rate-limit-redis';
import { RateLimiterMemory } from 'rate-limiter-flexible';
import { createRegistry, floodGuard } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { messagesOf } from '../rig/client.mjs';
import { startRedis } from '../rig/redis-server.mjs';
import { timed } from '../rig/stopwatch.mjs';

/** Never reached. Numbers past 2³¹ would take V8 longer to print than those of any real limit. */
const limit = 1e6;
const windowMs = 600_000;

const limiters = {
  sessionward: { limiter: 'ours' },
  'express-rate-limit': { limiter: 'rateLimit' },
  'rate-limiter-flexible': { limiter: 'flexible' },
};
/** These send the very headers that we do. */
const alike = {
  'rate-limiter-flexible, both levels': { limiter: 'flexible', ceiling: true },
  'req.flood and two headers, no limiter': { limiter: 'floor' },
};
const ratios = {
  'times less than express-rate-limit': (m) => m['express-rate-limit'] / m.sessionward,
  'times less than rate-limiter-flexible': (m) => m['rate-limiter-flexible'] / m.sessionward,
};

export const cases = [
  {
    title: 'floodGuard, both levels and headers',
    measure: 'inside',
    contestants: { ...limiters, ...alike },
    ratios,
  },
  {
    title: 'floodGuard, the whole request',
    measure: 'cpu',
    contestants: { bare: {}, ...limiters, ...alike },
    ratios: { 'times the bare route': (m) => m.sessionward / m.bare },
  },
  ...[1000, 1e6].map((clients) => ({
    title: `floodGuard, by address, ${clients} IPv6 clients in turn behind a proxy`,
    measure: 'inside',
    setup: { ipv6: clients },
    contestants: limiters,
    ratios,
  })),
  {
    title: 'floodGuard, 1M distinct keys',
    measure: 'heap',
    count: 1e6,
    setup: { direct: true },
    contestants: limiters,
  },
  {
    title: 'floodGuard.record, by keys seen',
    measure: 'cpu',
    setup: { direct: true, limiter: 'ours' },
    contestants: {
      '1,000 keys, repeated': { keys: 1000 },
      'each key new, after 100,000': { filled: 1e5 },
      'each key new, after 1,000,000': { filled: 1e6 },
    },
  },
  {
    title: 'floodGuard: record, settle and peek, with a limit by plan',
    measure: 'total',
    lanes: 32,
    setup: { quota: true },
    contestants: { memory: {}, Redis: { redis: true } },
  },
  {
    title: 'floodGuard with repeatLimit, by size of body',
    measure: 'inside',
    lanes: 1,
    setup: { limiter: 'repeats' },
    contestants: { '2 kB': { bytes: 2e3 }, '20 kB': { bytes: 2e4 }, '200 kB': { bytes: 2e5 } },
  },
  {
    title: 'floodGuard on Redis',
    measure: 'rate',
    lanes: 100,
    setup: { redis: true },
    contestants: { sessionward: { limiter: 'ours' }, '3 × rate-limit-redis': {} },
    ratios: { 'times as many': (m) => m.sessionward / m['3 × rate-limit-redis'] },
  },
];

export async function start(setup) {
  if (setup.quota) return { step: await quota(setup) };
  if (setup.redis) return { step: await onRedis(setup) };
  if (setup.direct) return { step: await direct(setup) };

  const app = express().set('trust proxy', setup.ipv6 ? 1 : false);
  app.use((req, _res, next) => {
    if (!setup.ipv6) req.user = { id: req.headers.authorization };
    next();
  });
  if (setup.bytes) app.use(express.json({ limit: '1mb' }));
  return { app: app.post('/', timed(middleware(setup)), (_req, res) => res.json({ ok: true })) };
}

/** Without `ceiling`, a peer counts one level only. */
function middleware({ limiter, ipv6, ceiling }) {
  if (limiter === undefined) return (_req, _res, next) => next();
  if (limiter === 'floor') return floor;
  if (limiter === 'ours') return floodGuard({ blockAfter: limit, windowMs });
  if (limiter === 'repeats') return floodGuard({ blockAfter: limit, windowMs, repeatLimit: 3 });

  const keyOf = ({ user, headers }) =>
    `${user.id}:${headers['x-session-id']}:${headers['x-agent-id']}`;
  if (limiter === 'rateLimit') {
    const options = { limit, windowMs, standardHeaders: 'draft-8', legacyHeaders: false };
    return rateLimit(ipv6 ? options : { ...options, keyGenerator: keyOf });
  }
  const duration = windowMs / 1000;
  const agents = new RateLimiterMemory({ points: limit, duration });
  const principals = new RateLimiterMemory({ points: 10 * limit, duration });
  let policy = `"agent";q=${limit};w=${duration}`;
  if (ceiling) policy += `, "principal";q=${10 * limit};w=${duration}`;
  const item = (name, { remainingPoints, msBeforeNext }) =>
    `"${name}";r=${remainingPoints};t=${Math.ceil(msBeforeNext / 1000)}`;
  return async (req, res, next) => {
    let left = item('agent', await agents.consume(ipv6 ? req.ip : keyOf(req)));
    if (ceiling) left += `, ${item('principal', await principals.consume(req.user.id))}`;
    res.setHeader('RateLimit-Policy', policy);
    res.setHeader('RateLimit', left);
    next();
  };
}

/** What any middleware must do to give the same output, with nothing counted. */
function floor(req, res, next) {
  req.flood = { user: req.user.id, agent: req.headers['x-agent-id'] };
  res.setHeader('RateLimit-Policy', '"agent";q=1000000;w=600, "principal";q=10000000;w=600');
  res.setHeader('RateLimit', '"agent";r=999999;t=600, "principal";r=9999999;t=600');
  next();
}

export function drive({ ipv6, limiter, bytes }, post) {
  const messages = bytes && JSON.stringify(messagesOf(bytes));
  return async (serial) => {
    const headers = {
      authorization: `user-${serial % 50}`,
      'x-session-id': '7694abb8-d051-492f-aa3b-ecaa8f06c47e',
      'x-agent-id': `agent-${serial % 7}`,
    };
    if (ipv6) {
      const client = (serial % ipv6).toString(16).padStart(6, '0');
      delete headers.authorization;
      headers['x-forwarded-for'] = `2001:db8:${client.slice(0, 4)}:${client.slice(4)}00::1`;
    }
    const reply = await post('/', bytes ? `[${serial},${messages}]` : '', headers);
    assert.match(limiter ? reply.headers.ratelimit : reply.text, limiter ? /r=\d+/ : /ok/);
  };
}

async function direct({ limiter, keys = Infinity, filled = 0 }) {
  const { record } = floodGuard({ blockAfter: limit, windowMs });
  const store = new MemoryStore();
  store.init({ windowMs });
  const flexible = new RateLimiterMemory({ points: limit, duration: windowMs / 1000 });
  const count = {
    ours: async (key) => (await record({ principal: key })).count,
    rateLimit: async (key) => (await store.increment(key)).totalHits,
    flexible: async (key) => (await flexible.consume(key)).consumedPoints,
  }[limiter];

  for (let serial = 0; serial < filled; serial += 1) await count(`earlier-${serial}`);
  return async (serial) => assert.ok((await count(`user-${serial % keys}`)) >= 1);
}

async function quota({ redis }) {
  const store = redis ? redisStore({ client: await startRedis() }) : undefined;
  const { record, peek } = floodGuard({
    registry: createRegistry({ store }),
    per: 'principal',
    resets: 'month',
    cost: 20,
    blockAfter: async () => limit,
  });
  return async (serial) => {
    const caller = { principal: `user-${serial % 1000}` };
    await (await record(caller)).settle(15);
    assert.ok((await peek(caller)).used >= 15);
  };
}

async function onRedis({ limiter }) {
  const client = await startRedis();
  const callerOf = (serial) => ({ principal: `user-${serial % 50}`, agent: `agent-${serial % 7}` });
  if (limiter === 'ours') {
    const registry = createRegistry({ store: redisStore({ client }) });
    const { record } = floodGuard({ registry, blockAfter: limit, windowMs });
    return async (serial) => assert.ok((await record(callerOf(serial))).count >= 1);
  }

  // A soft cap, a block and a ceiling, each waiting for the last, as stacked middleware does.
  const sendCommand = (...words) => client.sendCommand(words);
  const stores = ['soft:', 'hard:', 'all:'].map(
    (prefix) => new RedisStore({ prefix, sendCommand }),
  );
  for (const store of stores) await store.init({ windowMs });
  return async (serial) => {
    const { principal, agent } = callerOf(serial);
    for (const store of stores) {
      const key = store === stores[2] ? principal : `${principal}:${agent}`;
      assert.ok((await store.increment(key)).totalHits >= 1);
    }
  };
}
