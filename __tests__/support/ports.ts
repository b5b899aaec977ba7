import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { setTimeout } from 'node:timers/promises';

export async function freePort() {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return port;
}

/** For a program that does not say when it is ready. Fails if the program exits first. */
export async function untilListening(child, port) {
  for (let tries = 0; tries < 600 && child.exitCode === null; tries += 1) {
    const socket = connect(port, '127.0.0.1');
    const connected = await once(socket, 'connect').catch(() => false);
    socket.destroy();
    if (connected) return;
    await setTimeout(50);
  }
  throw new Error(`${child.spawnfile} did not start.`);
}
