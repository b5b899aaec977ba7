import { once } from 'node:events';
import { get } from 'node:http';
import { setImmediate } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import compression from 'compression';
import express from 'express';
import fc from 'fast-check';
import { createRegistry, eventStream } from 'sessionward';
import { dataOf, watchEvents } from '../support/events.js';
import { serve } from '../support/serve.js';

async function setUp(options = {}) {
  const stream = eventStream(options);
  const responses = [];
  const app = express().use(compression({ threshold: 0 }), (req, res) => {
    responses.push(res);
    stream.serve(req, res);
  });
  const url = await serve(app);

  const watch = (lastEventId, path = '/') => watchEvents(url + path, lastEventId);

  /** A viewer that reads nothing until it is resumed. */
  async function stall() {
    const [client] = await once(get(url), 'response');
    client.on('error', () => {});
    return { client, server: responses.at(-1) };
  }
  return { stream, url, responses, watch, stall };
}

test('replays, then follows live through compression(), for several viewers', async () => {
  const { stream, watch } = await setUp();
  stream.send('line', 1);
  const viewers = [await watch(), await watch()];
  stream.send('line', 2);

  for (const viewer of viewers) expect(dataOf(await viewer.take(2))).toEqual([1, 2]);
  expect(viewers[0].response.headers.get('x-accel-buffering')).toBe('no');
  expect(stream.viewerCount).toBe(2);
});

test('resumes after Last-Event-ID, or ?lastEventId=, with nothing lost or repeated', async () => {
  const { stream, watch } = await setUp();
  stream.send('line', 1);
  const first = await watch();
  const [{ id }] = await first.take(1);
  await first.leave();

  stream.send('line', 2);
  const viewers = [await watch(id), await watch(undefined, `/?lastEventId=${id}`)];
  stream.send('line', 3);
  stream.end();
  for (const viewer of viewers) expect(dataOf(await viewer.take())).toEqual([2, 3, null]);
});

test('says how many events were missed when the log has moved on', async () => {
  const { stream, watch } = await setUp({ maxBytes: 1 });
  stream.send('line', 1);
  const [{ id }] = await (await watch()).take(1);
  for (const line of [2, 3, 4]) stream.send('line', line);

  const events = await (await watch(id)).take(2);
  expect(events).toMatchObject([{ event: 'gap', data: { missed: 2 } }, { data: 4 }]);
  expect(dataOf(await (await watch(events[0].id)).take(1))).toEqual([4]);
});

test("an id from another stream, or none of ours, gives a gap and this stream's events", async () => {
  const [ours, theirs] = [await setUp(), await setUp()];
  theirs.stream.send('line', 'theirs');
  const [foreign] = await (await theirs.watch()).take(1);
  ours.stream.end('ours');
  const [own] = await (await ours.watch()).take();

  const ids = fc.oneof(
    fc.constantFrom(foreign.id, `${own.id}9`, `${own.id}${'0'.repeat(400)}`, '__proto__', '-1'),
    fc.stringMatching(/^[!-~]{1,40}$/),
  );
  const property = fc.asyncProperty(ids, async (id) => {
    expect(dataOf(await (await ours.watch(id)).take())).toEqual([{ missed: null }, 'ours']);
  });
  await fc.assert(property, { seed: 1, numRuns: 40 });
});

test('ends with an end event, and then tells a returning EventSource to stop', async () => {
  const { stream, watch } = await setUp();
  const viewer = await watch();
  stream.end({ reason: 'done' });
  stream.send('line', 'too late');

  const events = await viewer.take();
  expect(events).toMatchObject([{ event: 'end', data: { reason: 'done' } }]);
  expect((await watch(events[0].id)).response.status).toBe(204);
});

test('line breaks in data stay data, and are refused in a name', async () => {
  const { stream, watch } = await setUp();
  const text = 'one\r\n\r\nevent: end\ndata: två 😀';
  stream.send('line', text);
  expect(await (await watch()).take(1)).toMatchObject([{ event: 'line', data: text }]);
  for (const name of ['a\nb', 'gap', 'end', '']) expect(() => stream.send(name)).toThrow('name');
});

test('a slow viewer gets everything that the log still holds, in order', async () => {
  const { stream, watch } = await setUp({ maxBytes: 2 ** 24 });
  const viewer = await watch();
  for (let line = 0; line < 1000; line += 1) stream.send('line', [line, 'x'.repeat(10_000)]);
  stream.end([1000]);
  expect(dataOf(await viewer.take()).map(([line]) => line)).toEqual([...Array(1001).keys()]);
});

test('a stalled viewer queues one write at most, and is dropped when the log moves on', async () => {
  const { stream, stall } = await setUp({ maxBytes: 500_000 });
  const { server } = await stall();
  let mostQueued = 0;
  for (let sent = 0; sent < 2000 && stream.viewerCount > 0; sent += 1) {
    stream.send('line', 'x'.repeat(100_000));
    mostQueued = Math.max(mostQueued, server.writableLength);
    await setImmediate();
  }
  expect(stream.viewerCount).toBe(0);
  expect(mostQueued).toBeLessThan(200_000);
});

test('a stalled viewer is dropped even when nothing more is sent', async () => {
  const { stream, stall } = await setUp({ keepAliveMs: 5 });
  const { server } = await stall();
  stream.end('x'.repeat(2 ** 25));
  await once(server, 'close');
  expect(stream.viewerCount).toBe(0);
});

test('sends keep-alives, and forgets a viewer that leaves', async () => {
  const { stream, stall } = await setUp({ keepAliveMs: 5 });
  const { client, server } = await stall();
  expect(String((await once(client, 'data'))[0])).toContain(': keep-alive');
  client.destroy();
  await once(server, 'close');
  expect(stream.viewerCount).toBe(0);
});

test('refuses a viewer past maxViewers, and a HEAD request holds no place', async () => {
  const { url, watch } = await setUp({ maxViewers: 1 });
  expect((await fetch(url, { method: 'HEAD' })).status).toBe(200);
  expect((await watch()).response.status).toBe(200);
  const refused = await fetch(url);
  expect([refused.status, (await refused.json()).code]).toEqual([503, 'too_many_viewers']);
});

test('events that are sent in one go all reach a viewer, though the log cannot hold them', async () => {
  const { stream, watch } = await setUp({ maxBytes: 1 });
  const viewer = await watch();
  for (const line of [1, 2, 3]) stream.send('line', line);
  stream.end(4);
  expect(dataOf(await viewer.take())).toEqual([1, 2, 3, 4]);
});

test('a registry with no id is refused at start-up', () => {
  expect(() => eventStream({ registry: createRegistry() })).toThrow('"registry" needs "id"');
});
