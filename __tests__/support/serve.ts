import { once } from 'node:events';
import { createServer } from 'node:http';
import { afterEach } from '@jest/globals';

const servers = new Set();

afterEach(() => {
  for (const server of servers) server.close().closeAllConnections();
  servers.clear();
});

/** Serves the app on a free loopback port until the test ends, and returns its URL. */
export async function serve(app) {
  const server = createServer(app).listen(0, '127.0.0.1');
  servers.add(server);
  await once(server, 'listening');
  return `http://127.0.0.1:${server.address().port}`;
}
