import { requireBearerAuth } from '@modelcontextprotocol/sdk/server/auth/middleware/bearerAuth.js';
import { expect, test } from '@jest/globals';
import compression from 'compression';
import cors from 'cors';
import express from 'express';
import session from 'express-session';
import helmet from 'helmet';
import pinoHttp from 'pino-http';
import { testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';
import { clientOf, ERAS, mountService } from './service.js';

const verifier = {
  verifyAccessToken: async (token) => ({
    token,
    clientId: 'shared-app',
    scopes: [],
    expiresAt: Date.now() / 1000 + 3600,
    extra: { sub: token.replace('-secret', '') },
  }),
};

async function setUp() {
  const context = testRegistry();
  const lines = [];
  const logging = { level: 'debug', autoLogging: false, quietReqLogger: true };
  const nested = express.Router({ mergeParams: true });
  const service = mountService(nested, context.registry);
  const subApp = express().use('/sessions/:sessionId', nested);
  const app = express()
    .use(pinoHttp(logging, { write: (line) => lines.push(line) }))
    .use(helmet(), cors({ origin: true }), compression({ threshold: 0 }))
    .use(session({ secret: 'test', resave: false, saveUninitialized: true }))
    .use(requireBearerAuth({ verifier }))
    .use('/api', subApp);
  const url = await serve(app);
  const as = (user, sessionId = 's1', headers = {}) =>
    clientOf(`${url}/api/sessions/${sessionId}`, {
      Authorization: `Bearer ${user}-secret`,
      ...headers,
    });
  return { ...context, service, lines, as };
}

test("a replay has the first answer, and this request's own cookie and CORS headers", async () => {
  const { as, service } = await setUp();
  const first = await as('ann', 's1', { Origin: 'https://one.example' }).prompt();
  const second = await as('ann', 's1', { Origin: 'https://two.example' }).prompt();

  expect(await second.json()).toEqual(await first.json());
  expect(Object.fromEntries(second.headers)).toMatchObject({
    'idempotent-replayed': 'true',
    'access-control-allow-origin': 'https://two.example',
    'content-encoding': 'gzip',
    'x-content-type-options': 'nosniff',
  });
  expect(second.headers.getSetCookie()).toHaveLength(1);
  expect(second.headers.getSetCookie()).not.toEqual(first.headers.getSetCookie());

  await as('bob').prompt();
  await as('ann', 's2').prompt();
  expect(service.runs).toBe(3);
});

test.each(ERAS)("a %s tool opens the gate of its own caller's session only", async (era) => {
  const { as, warnings } = await setUp();
  const call = await as('ann').connect(era);
  expect((await call('whoami')).caller).toMatchObject({ principal: 'ann', session: 's1' });
  expect(await as('ann').hook('Write')).toContain('Get approval.');

  await call('approve');
  expect(await as('ann').hook('Write')).toBeUndefined();
  expect(await as('ann', 's2').hook('Write')).toBeDefined();
  expect(await as('bob').hook('Write')).toBeDefined();
  expect(warnings).toEqual([]);
});

test.each(ERAS)('progress in the %s era arrives while its call still runs', async (era) => {
  const { as, service } = await setUp();
  const call = await as('ann').connect(era);
  expect(await call('wait', undefined, { onprogress: service.release })).toBe('released');
});

test('decisions reach the request log, with no token, key or body', async () => {
  const { as, lines } = await setUp();
  await as('ann').prompt('key-secret');
  await as('ann').prompt('key-secret');
  await as('ann').hook('Write');

  const logged = lines.map((line) => JSON.parse(line).decision);
  expect(logged.map(({ action }) => action)).toEqual(['replay', 'deny']);
  expect(logged[1].matched).toContain('a.txt');
  expect(lines.join()).not.toMatch(/secret|Hello/);
});
