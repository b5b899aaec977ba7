import { PassThrough, pipeline } from 'node:stream';
import { promisify } from 'node:util';
import { describe, expect, test } from '@jest/globals';
import { disconnect, eventually, guardedApp } from './guarded-app.js';
import { STORES } from './stores.js';

const NOT_REPLAYABLE = { status: 409, code: 'idempotency_not_replayable' };
const closed = (stream) => new Promise((resolve) => stream.once('close', resolve));

describe.each(STORES)('on %s', (_, makeStore) => {
  /** An app whose first write has not begun to answer. Any later run answers at once. */
  async function running(options) {
    const handler = (_req, res, run) => run > 1 && res.send('again');
    const app = await guardedApp({ handler, waitMs: 60_000, store: makeStore(), ...options });
    const first = app.begin();
    const { res, next } = await app.run(1);
    return { ...app, res, next, leave: () => disconnect(first, res) };
  }

  describe.each([
    ['a pipe', (res) => new PassThrough().pipe(res)],
    ['a pipeline', (res, next) => pipeline(new PassThrough(), res, next)],
  ])('%s whose client leaves before the first byte', (_, answer) => {
    test('gives a retry a prompt 409, and never runs again', async () => {
      const { send, res, next, leave } = await running();
      answer(res, next);
      await leave();
      expect(await send()).toMatchObject(NOT_REPLAYABLE);
    });

    test('frees the key if it was to carry a failure', async () => {
      const { send, res, next, leave } = await running();
      answer(res.status(502), next);
      await leave();
      expect((await send()).text).toBe('again');
    });
  });

  test('sendFile for a client that has gone gives a retry a prompt 409', async () => {
    const { send, res, leave } = await running();
    await leave();
    res.sendFile(__filename, { dotfiles: 'allow' });
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('a pipeline for a client that has gone never runs again once its head is flushed', async () => {
    const { send, res, next, leave, clock } = await running();
    await leave();
    res.flushHeaders();
    // Node 20 calls back with its error, and Node 24 throws it.
    await promisify(pipeline)(new PassThrough(), res).catch(next);
    await send({ key: 'other' });
    clock.advance(60_000);
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('a pipe that its client cut short is not replayed as whole when the handler ends it', async () => {
    const { send, res, leave } = await running();
    const source = new PassThrough();
    source.pipe(res);
    source.write('half');
    await eventually(() => res.headersSent);
    await leave();
    res.end();
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('a source that fails before its first byte frees the key', async () => {
    const { send, res } = await running();
    const source = new PassThrough();
    pipeline(source, res, () => {});
    source.destroy(new Error('failed'));
    await closed(res);
    expect((await send()).text).toBe('again');
  });

  test('an error page never becomes the end of an answer begun for a client that has gone', async () => {
    const { send, res, next, leave, clock } = await running();
    await leave();
    res.write('half');
    next(new Error('failed'));
    await send({ key: 'other' });
    clock.advance(60_000);
    expect(await send()).toMatchObject(NOT_REPLAYABLE);
  });

  test('a follower is cut off when waitMs of silence has passed on the clock', async () => {
    const { send, res, leave, clock, registry } = await running({ waitMs: 20 });
    res.write('one;');
    await leave();
    registry.on('decision', () => clock.advance(20));
    await expect(send()).rejects.toThrow('aborted');
  });
});
