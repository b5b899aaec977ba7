import { EventEmitter, once } from 'node:events';
import express from 'express';
import { mcpSessionRouter } from 'sessionward';
import { testLogin, testRegistry } from '../../support/registry.js';
import { serve } from '../../support/serve.js';
import { buildServer } from './servers.js';

export const MINUTE = 60_000;

/** Tokens read `<principal>:<scope>:<scope>…`. "team" has no principal, and "bad…" is refused. */
export function verifyToken(token) {
  if (token.startsWith('bad')) return null;
  const [principal, ...scopes] = token.split(':');
  return { principal: principal === 'team' ? undefined : principal, scopes };
}

export const bearer = (token) => ({ Authorization: `Bearer ${token}` });
export const login = (user) => ({ 'X-Test-Login': user });

/** Serves a router at /mcp. `built` lists each call of its factory, and why that server closed. */
export async function setUp(options = {}) {
  const { sdk = 'v2', store, context = testRegistry({ store }), mount, before, ...rest } = options;
  const events = new EventEmitter();
  const built = [];
  const router = mcpSessionRouter({
    registry: context.registry,
    async server(given) {
      const entry = { ...given, closed: [] };
      built.push(entry);
      given.onClose((reason) => {
        entry.closed.push(reason);
        events.emit('closed', reason);
      });
      await before?.(given);
      return (entry.server = buildServer(sdk, events));
    },
    ...rest,
  });
  const app = express().use(testLogin);
  if (mount) mount(app, router);
  else app.use('/mcp', router);
  const origin = await serve(app);
  const next = async (event) => (await once(events, event))[0];
  const codes = (action) =>
    context.decisions.filter((each) => each.action === action).map(({ code }) => code);
  return { ...context, router, built, events, next, codes, origin, url: `${origin}/mcp` };
}
