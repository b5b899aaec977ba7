import express from 'express';
import { createRegistry, harnessGuard } from '../../../dist/index.js';
import { listen } from './sandbox.mjs';

/** Serves the built harnessGuard. `options` may be a function of the registry and the app. */
export async function guardServer(t, options) {
  const registry = createRegistry();
  t.after(() => registry.close());
  const app = express();
  const given = typeof options === 'function' ? options(registry, app) : options;
  app.use('/hooks', harnessGuard({ registry, ...given }));
  const { url, stop } = await listen(t, app);
  return { registry, url, hooksUrl: `${url}/hooks`, stop };
}
