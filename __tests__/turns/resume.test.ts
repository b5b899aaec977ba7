import { expect, test } from '@jest/globals';
import compression from 'compression';
import { chatApp, disconnect, onEachStore, runsAnew, streaming } from './chat-app.js';

onEachStore((instances) => {
  test('resume gives the running turn with its own head, and 204 before and after', async () => {
    const { one, two } = await instances();
    const none = { status: 204, headers: { 'cache-control': 'no-store' } };
    expect(await two.resume().done).toMatchObject(none);
    const client = one.prompt();
    const { res, turn } = await one.run(1);
    await disconnect(client, res);
    const early = two.resume();
    res.status(202).cookie('secret', '1').type('application/x-ndjson');
    res.set('Cache-Control', 'max-age=60, no-transform').write(Buffer.of(0, 255));
    const readers = [early, two.resume()];
    await Promise.all(readers.map(({ response }) => response));
    res.end('é');
    for (const { done } of readers) {
      const { status, bytes, headers } = await done;
      expect([status, bytes]).toEqual([202, Buffer.of(0, 255, 0xc3, 0xa9)]);
      expect(headers).toMatchObject({
        'content-type': 'application/x-ndjson',
        'cache-control': 'no-store, no-transform',
        'turn-id': turn.id,
      });
      expect(headers).not.toHaveProperty('set-cookie');
    }
    expect(await two.resume().done).toMatchObject(none);
  });

  test('an id reaches a finished turn from any route, and an offset skips bytes', async () => {
    const { one, two } = await instances();
    const { client, res, turn } = await streaming(one);
    const live = two.resume({ query: '?offset=2' });
    await live.until('e;');
    res.end('two');
    await client.done;
    await runsAnew(one);
    const textOf = async ({ id }, offset) =>
      (await two.resume({ session: null, query: `?turn=${id}&offset=${offset}` }).done).text;
    expect((await live.done).text).toBe('e;two');
    expect([await textOf(turn, 0), await textOf(turn, 5), await textOf(turn, 99)]).toEqual([
      'one;two',
      'wo',
      '',
    ]);
    expect(await textOf(one.runs[1].turn, 1)).toBe('new');
  });

  test('an answer past maxResponseBytes goes on for its own client alone', async () => {
    const { one, two } = await instances({ maxResponseBytes: 10 });
    const { client, res } = await streaming(one);
    const reader = two.resume();
    await reader.until('one;');
    res.write('far too much;');
    await expect(reader.done).rejects.toThrow('aborted');
    expect((await two.resume().done).code).toBe('turn_not_resumable');
    expect((await two.prompt('other').done).code).toBe('turn_in_progress');
    res.end();
    expect((await client.done).text).toBe('one;far too much;');
  });
});

test('an offset into a compressed answer counts the bytes that the client decoded', async () => {
  const app = await chatApp({
    after: () => [compression({ threshold: 0 })],
    handler: (_req, res) => res.send('one;two'),
  });
  const headers = { 'Accept-Encoding': 'gzip' };
  const first = await app.prompt('hi', { headers }).done;
  expect(first.headers['content-encoding']).toBe('gzip');
  const query = `?turn=${first.headers['turn-id']}&offset=4`;
  expect((await app.resume({ query, headers }).done).text).toBe('two');
});

test('a finished turn is gone after ttlMs', async () => {
  const app = await chatApp({ ttlMs: 1000 });
  await runsAnew(app);
  const sent = { query: `?turn=${app.runs[0].turn.id.toUpperCase()}` };
  app.clock.advance(999);
  expect((await app.resume(sent).done).text).toBe('anew');
  app.clock.advance(1);
  expect((await app.resume(sent).done).status).toBe(204);
});

test.each(['offset=-1', 'offset=1.5', 'offset=', 'offset=1&offset=2', 'turn=', 'turn=a&turn=b'])(
  '?%s gets a 400, and stops nothing',
  async (query) => {
    const app = await chatApp();
    const { turn } = await streaming(app);
    expect((await app.resume({ query: `?${query}` }).done).code).toBe('turn_query_invalid');
    expect((await app.stop({ query: `?${query}` })).code).toBe('turn_query_invalid');
    expect(turn.signal.aborted).toBe(false);
  },
);
