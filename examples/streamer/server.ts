import { once } from 'node:events';
import { mkdir, mkdtemp } from 'node:fs/promises';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pino } from 'pino';
import { createRegistry, memoryStore } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { createApp } from './app.js';
import { newToken } from './auth.js';
import { Sessions } from './sessions.js';
import { settings } from './settings.js';

// The log goes to stderr, apart from the token that is printed below.
const logger = pino({ level: settings.LOG_LEVEL }, process.stderr);

async function main(): Promise<void> {
  const token = settings.TOKEN ?? newToken();
  const workspace = settings.WORKSPACE ?? (await mkdtemp(join(tmpdir(), 'streamer-')));
  await mkdir(workspace, { recursive: true });

  const redis = settings.REDIS_URL ? await connectRedis(settings.REDIS_URL) : undefined;
  const registry = createRegistry({
    store: redis ? redisStore({ client: redis }) : memoryStore(),
    identify: (req) => ({ principal: req.res?.locals.principal }),
  });

  const server = createServer().listen(settings.PORT, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  const url = `http://127.0.0.1:${port}`;

  const sessions = new Sessions({ registry, logger, url, workspace });
  const origins = settings.ORIGIN ? [settings.ORIGIN] : [url, `http://localhost:${port}`];
  server.on('request', createApp({ registry, logger, sessions, token, origins }));

  async function stop(): Promise<void> {
    server.close();
    await sessions.close();
    await registry.close();
    server.closeAllConnections();
    redis?.destroy();
  }
  let stopping: Promise<void> | undefined;
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) {
    process.on(signal, () => void (stopping ??= stop()));
  }

  console.log(`
  Streamer   ${url}
  Agent      ${settings.AGENT === 'demo' ? 'a scripted demo, with no model' : 'Claude Code'}
  Workspace  ${workspace}
  Token      ${settings.TOKEN ? 'the value of TOKEN' : token}
  Open       ${origins[0]}/${settings.TOKEN ? '' : `#token=${token}`}
`);
}

async function connectRedis(redisUrl: string) {
  const { createClient } = await import('redis');
  return createClient({ url: redisUrl })
    .on('error', (error: Error) => logger.error({ reason: String(error) }, 'Redis is unreachable'))
    .connect();
}

main().catch((error: Error) => {
  console.error(`The streamer could not start: ${error.message}`);
  process.exit(1);
});
