import { once } from 'node:events';
import { describe, expect, test } from '@jest/globals';
import { memoryStore } from 'sessionward';
import { remoteStore } from '../support/remote-store.js';
import { disconnect, guardedApp } from './guarded-app.js';

const SHUTTING_DOWN = {
  status: 503,
  code: 'shutting_down',
  headers: { 'retry-after': '1', 'x-should-retry': 'true', connection: 'close' },
};
const KEEP_ALIVE = { headers: { Connection: 'keep-alive' } };

/** An instance that is about to close, with one write running, and the one that replaces it. */
async function deploy(sent) {
  const backing = memoryStore();
  const { store, link } = remoteStore(backing);
  const old = await guardedApp({ store, handler: null, waitMs: 60_000 });
  const fresh = await guardedApp({ store: remoteStore(backing).store, now: () => old.clock.now });
  const first = old.begin(sent);
  return { old, fresh, link, first, ...(await old.run(1)) };
}

describe('while the registry closes', () => {
  test('new writes and waiting duplicates get a 503, and the running write is saved', async () => {
    const { old, fresh, first, res } = await deploy();
    const waiting = old.send(KEEP_ALIVE);
    await old.arrived(2);
    const closed = old.registry.close();
    expect(await waiting).toMatchObject(SHUTTING_DOWN);
    expect(await old.send({ key: 'new', ...KEEP_ALIVE })).toMatchObject(SHUTTING_DOWN);
    expect((await old.guard.run({}, 'k', {}, () => 1)).code).toBe('shutting_down');
    res.status(201).send('once');
    await closed;
    expect((await first.done).text).toBe('once');
    expect(await fresh.send()).toMatchObject({ text: 'once', replayed: true });
    expect(fresh.warnings).toEqual([]);
  });

  test('a follower is cut off, and the first client reads on to the end', async () => {
    const { old, first, res } = await deploy(KEEP_ALIVE);
    res.write('one;');
    const follower = old.begin();
    await follower.until('one;');
    const closed = old.registry.close();
    await expect(follower.done).rejects.toThrow('aborted');
    const hungUp = once(res.socket, 'finish');
    res.end('two');
    expect((await first.done).text).toBe('one;two');
    await Promise.all([closed, hungUp]);
  });

  test('a write whose client has gone is waited for, and so is a save that has failed', async () => {
    const { old, fresh, link, first, res } = await deploy();
    await disconnect(first, res);
    const order = [];
    const closed = old.registry.close().then(() => order.push('closed'));
    link.down = true;
    res.send('once');
    await once(res, 'close');
    order.push('back');
    link.down = false;
    await closed;
    expect(order).toEqual(['back', 'closed']);
    expect(await fresh.send()).toMatchObject({ text: 'once', replayed: true });
  });

  test.each([
    ['has not begun', () => {}],
    ['has begun', (res) => res.write('one;')],
  ])('at the time limit, an answer that %s is cut, and keeps its key', async (_, begin) => {
    const { old, fresh, first, res } = await deploy();
    begin(res);
    res.on('close', () => res.end('as if whole'));
    await old.registry.close({ timeoutMs: 1 });
    await expect(first.done).rejects.toThrow(/aborted|hang up/);
    expect((await fresh.send()).code).toBe('idempotency_not_replayable');
    expect(fresh.warnings).toEqual(['close_timed_out']);
  });
});

test('a write that runs while its owner is forgotten is not stored', async () => {
  const { send, run, registry } = await guardedApp({ handler: null });
  const first = send({ headers: { 'X-Test-Login': 'ann' } });
  const { res } = await run(1);
  await registry.forget({ principal: 'ann' });
  res.send('private');
  await first;
  expect((await registry.snapshot()).idempotency.entries).toBe(0);
});
