import { randomUUID } from 'node:crypto';
import { appendFileSync } from 'node:fs';
import { Redis } from 'ioredis';
import { createRegistry, eventStream, floodGuard } from 'sessionward';
import { redisStore } from 'sessionward/redis';
import { serve } from './app.mjs';

const { sentinelPort, ledger } = JSON.parse(process.argv[2]);
const note = (entry) =>
  appendFileSync(ledger, `${JSON.stringify({ ...entry, pid: process.pid })}\n`);

const client = new Redis({ sentinels: [{ host: '127.0.0.1', port: sentinelPort }], name: 'soak' });
await client.on('error', () => {}).ping();
// A starved test machine must not pass for an outage.
const registry = createRegistry({ store: redisStore({ client, timeoutMs: 5000 }) });
const news = eventStream({ registry, id: 'news' });
process.on('warning', ({ code }) => note({ warning: code }));

const { app, server } = await serve({
  registry,
  flood: floodGuard({ registry, blockAfter: 1e6, principalLimit: 1e9 }),
  routers: { '/mcp': {} },
  effect({ id, kind }) {
    const receipt = randomUUID();
    note({ id, kind, receipt, at: Date.now() });
    if (kind === 'write') news.send('written', id);
    return receipt;
  },
});
app.get('/news', news.serve);

// oxlint-disable-next-line no-misused-promises
process.once('SIGTERM', async () => {
  server.close();
  await registry.close();
  client.disconnect();
});
process.send(server.address().port);
