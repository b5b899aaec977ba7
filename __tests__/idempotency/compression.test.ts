import { randomBytes } from 'node:crypto';
import { gzipSync } from 'node:zlib';
import { expect, test } from '@jest/globals';
import compression from 'compression';
import express from 'express';
import { guardedApp } from './guarded-app.js';

const accepting = (coding) => ({ headers: { 'Accept-Encoding': coding } });
const compressedAfter = (options) =>
  guardedApp({ handler: null, after: [compression()], ...options });

test('a follower behind compression() gets each event as it is written', async () => {
  const { url, run } = await guardedApp({ handler: null, before: [compression(), express.json()] });
  const post = () => fetch(url, { method: 'POST', headers: { 'Idempotency-Key': 'k' } });
  const first = post();
  const { res } = await run(1);
  res.type('text/event-stream').write('one;');
  res.flush();
  await first;
  const follower = await post();
  expect(follower.headers.get('content-encoding')).toBe('gzip');
  expect(Buffer.from((await follower.body.getReader().read()).value).toString()).toBe('one;');
});

test.each(['gzip', 'deflate', 'br'])(
  'an answer in %s is decoded for a retry that cannot read it',
  async (coding) => {
    const text = randomBytes(100_000).toString('hex');
    const { send } = await compressedAfter({ handler: (_req, res) => res.send(text) });
    const first = await send(accepting(coding));
    expect(first.headers['content-encoding']).toBe(coding);
    expect((await send(accepting(coding))).bytes.equals(first.bytes)).toBe(true);

    for (const sent of [{}, accepting(`${coding};q=0, zstd`)]) {
      const retry = await send(sent);
      expect(retry.headers['content-encoding']).toBeUndefined();
      expect(retry.replayed && retry.text === text).toBe(true);
    }
  },
);

test('a follower that cannot read the first encoding gets each event decoded', async () => {
  const { begin, run } = await compressedAfter();
  begin(accepting('gzip'));
  const { res } = await run(1);
  res.type('text/event-stream').write('one;');
  res.flush();
  const follower = begin();
  await follower.until('one;');
  const rest = randomBytes(500_000).toString('hex');
  res.end(rest);
  expect((await follower.done).text === `one;${rest}`).toBe(true);
});

test('an encoding that the handler gives every client is replayed as it is', async () => {
  const bytes = gzipSync('packed');
  const handler = (_req, res) => res.set('Content-Encoding', 'gzip').send(bytes);
  const { send } = await guardedApp({ handler });
  await send();
  expect(await send()).toMatchObject({ bytes, replayed: true });
});
