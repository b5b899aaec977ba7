import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import compression from 'compression';
import express from 'express';
import pinoHttp from 'pino-http';
import {
  ANN,
  chatApp,
  disconnect,
  eventually,
  onEachStore,
  runsAnew,
  streaming,
  twoInstances,
} from './chat-app.js';

const STOPPED = { status: 409, code: 'turn_stopped', headers: { 'x-should-retry': 'false' } };

onEachStore((instances) => {
  test('Stop aborts, closes, ends every reader and frees the session', async () => {
    const { one, two } = await instances();
    const { client, res, turn } = await streaming(one);
    const readers = [client, two.resume(), two.prompt()];
    await Promise.all(readers.map(({ until }) => until('one;')));
    const seen = [];
    turn.signal.addEventListener('abort', () => seen.push('abort') && res.write('late'));
    res.on('close', () => seen.push(`close, finished: ${res.writableFinished}`) && res.end('late'));
    expect(await two.stop()).toEqual({ stopped: true });
    expect(await runsAnew(two)).toBe(true);
    for (const { done } of readers) expect((await done).text).toBe('one;');
    expect(seen).toEqual(['abort', 'close, finished: false']);
    expect(one.reasons()[0]).toBe('stopped');
    expect(await two.stop()).toEqual({ stopped: false });
    const again = await two.resume({ query: `?turn=${turn.id}` }).done;
    expect(again).toMatchObject({ text: 'one;', headers: { 'turn-stopped': 'true' } });
  });

  test('a turn stopped before its headers answers 409, whatever its handler does next', async () => {
    const { one, two } = await instances();
    const client = one.prompt();
    const { res, turn } = await one.run(1);
    res.set({ 'Content-Length': '9999', 'Content-Encoding': 'gzip' });
    await two.stop();
    expect(await client.done).toMatchObject({ ...STOPPED, headers: { 'turn-id': turn.id } });
    res.status(200).json({ late: true });
    expect(await two.resume({ query: `?turn=${turn.id}` }).done).toMatchObject(STOPPED);
  });

  test('a close listener that throws does not keep the session busy', async () => {
    const { one, two } = await instances();
    const { client, res } = await streaming(one);
    res.on('close', () => {
      throw new Error('Nothing to abort.');
    });
    expect(await two.stop()).toEqual({ stopped: true });
    expect((await client.done).text).toBe('one;');
    expect(await runsAnew(two)).toBe(true);
    expect(two.warnings).toEqual(['turn_end_failed']);
  });

  test('a stop that names an earlier turn leaves the running one alone', async () => {
    const { one, two } = await instances();
    await runsAnew(one);
    const { turn } = await streaming(one);
    expect(await two.stop({ query: `?turn=${one.runs[0].turn.id}` })).toEqual({ stopped: false });
    expect(turn.signal.aborted).toBe(false);
    expect(await two.stop({ session: null, query: `?turn=${turn.id}` })).toEqual({ stopped: true });
  });

  test('a turn whose client has gone is stopped too, and cannot be joined', async () => {
    const { one, two } = await instances();
    const { client, res } = await streaming(one);
    await disconnect(client, res);
    await Promise.all([once(res, 'close'), two.stop()]);
    expect(await runsAnew(two)).toBe(true);
    await eventually(() => res.destroyed);
  });

  test.each([
    ['endSession', (registry) => registry.endSession(ANN)],
    ['forget', (registry) => registry.forget({ principal: 'ann' })],
  ])('%s stops a turn, and leaves nothing to resume', async (_, drop) => {
    const { one, two } = await instances();
    const { client, turn } = await streaming(one);
    await drop(two.registry);
    await client.done;
    expect(one.reasons()).toEqual(['session-ended']);
    expect((await two.resume({ query: `?turn=${turn.id}` }).done).status).toBe(204);
    expect(await runsAnew(two)).toBe(true);
  });

  test.each(['following', 'waiting for the head'])(
    'a turn is abandoned once nobody is %s',
    async (how) => {
      const { one, two } = await instances({ abandonAfterMs: 1000, now: Date.now });
      const client = one.prompt();
      const { res, turn } = await one.run(1);
      if (how === 'following') res.write('one;');
      const reader = two.resume();
      await two.arrived(two === one ? 2 : 1);
      await disconnect(client, res);
      await sleep(1500);
      expect(turn.signal.aborted).toBe(false);
      reader.req.destroy();
      await once(res, 'close');
      expect(one.codes().at(-1)).toBe('turn_abandoned');
    },
  );
});

test('those who wait for the head of a stopped turn get its 409', async () => {
  const app = await chatApp();
  const clients = [app.prompt(), app.prompt(), app.prompt()];
  await app.run(1);
  clients.push(app.resume());
  await app.arrived(4);
  await app.prompt('other').done;
  await app.stop();
  for (const { done } of clients) expect(await done).toMatchObject(STOPPED);
});

test('a pipeline loses its source, and its client sees a clean end', async () => {
  const app = await chatApp();
  const { client, res, next } = await streaming(app);
  const source = new PassThrough();
  const failed = pipeline(source, res).catch(next);
  await app.stop();
  await failed;
  expect([source.destroyed, (await client.done).text]).toEqual([true, 'one;']);
});

test('a handler that throws its abort does not cost the client its answer', async () => {
  const { one } = await twoInstances();
  const { client, turn, next } = await streaming(one);
  turn.signal.addEventListener('abort', () => next(turn.signal.reason));
  await one.stop();
  expect((await client.done).text).toBe('one;');
});

test('an answer that is short of its Content-Length is cut', async () => {
  const app = await chatApp({ handler: (_req, res) => res.set('Content-Length', '8') });
  const { client } = await streaming(app);
  const reader = app.resume();
  await reader.until('one;');
  await app.stop();
  for (const { done } of [client, reader]) await expect(done).rejects.toThrow('aborted');
});

test.each(['before', 'after'])(
  'with compression %s the guard, the 409 is readable',
  async (side) => {
    const app = await chatApp({ [side]: () => [compression({ threshold: 0 }), express.json()] });
    const client = app.prompt('hi', { headers: { 'Accept-Encoding': 'identity' } });
    await app.run(1);
    await app.stop();
    expect(await client.done).toMatchObject(STOPPED);
  },
);

test('the request log sees a stopped turn complete once', async () => {
  const lines = [];
  const log = pinoHttp({ level: 'info' }, { write: (line) => lines.push(JSON.parse(line).msg) });
  const app = await chatApp({ before: () => [log, express.json()] });
  const { res } = await streaming(app);
  await app.stop();
  await eventually(() => res.destroyed);
  expect(lines).toEqual(['request completed']);
});

test('a stop whose message is lost is sent again', async () => {
  const { one, two } = await twoInstances();
  await streaming(one);
  one.link.deaf = true;
  const stopped = two.stop();
  await two.arrived(1);
  await two.prompt('other').done;
  one.link.deaf = false;
  expect(await stopped).toEqual({ stopped: true });
});

test('a throw from onEnd is reported, and frees the session all the same', async () => {
  const app = await chatApp({ onEnd: () => Promise.reject(new Error('failed')) });
  expect([await runsAnew(app), await runsAnew(app)]).toEqual([true, true]);
  expect(app.warnings).toEqual(['turn_end_failed']);
});
