import { EventEmitter, once } from 'node:events';
import { expect, test } from '@jest/globals';
import { memoryStore } from 'sessionward';
import { MINUTE, setUp } from './support/router.js';
import { open, refusalOf, stateless, toolCall } from './support/wire.js';

/** Once armed, `pass` holds its next caller until the test lets it go. */
function gate() {
  const events = new EventEmitter();
  return {
    pass: () => new Promise((go) => events.emit('held', go) || go()),
    arm: async () => (await once(events, 'held'))[0],
  };
}

/** A store whose record writes, once they are made, are answered through the gate. */
function gatedStore({ pass }) {
  const store = memoryStore();
  const records = (name, limits) => {
    const share = store.records(name, limits);
    const write = async (...args) => {
      const written = share.write(...args);
      await pass();
      return written;
    };
    return { write, read: share.read.bind(share), delete: share.delete.bind(share) };
  };
  return { ...store, records };
}

test.each([
  ['call', (session) => session.send(toolCall('echo'))],
  ['GET', (session) => session.get()],
])('a %s that was waiting on the store at shutdown opens nothing', async (_, send) => {
  const held = gate();
  const { url, clock, registry, built } = await setUp({ store: gatedStore(held) });
  const session = await open(url);
  clock.advance(30 * MINUTE);
  const armed = held.arm();
  const response = send(session);
  const go = await armed;
  await registry.close();
  go();
  expect((await response).status).toBe(503);
  expect(built).toHaveLength(1);
});

test('a stateless call that was waiting on the store at shutdown builds nothing', async () => {
  const held = gate();
  const { url, registry, built } = await setUp({ store: gatedStore(held) });
  const armed = held.arm();
  const response = stateless(url, toolCall('echo', '', { callId: 'call_1' }));
  const go = await armed;
  await registry.close();
  go();
  expect([await refusalOf(response), built]).toEqual([[503, 'shutting_down'], []]);
});

test('a rebuild that shutdown cuts short gets 503, never 404', async () => {
  const held = gate();
  const { url, clock, registry } = await setUp({ before: held.pass });
  const session = await open(url);
  clock.advance(30 * MINUTE);
  const armed = held.arm();
  const response = session.send(toolCall('echo'));
  const go = await armed;
  const closing = registry.close();
  go();
  await closing;
  expect(await refusalOf(response)).toEqual([503, 'shutting_down']);
});
