import { once } from 'node:events';
import { describe, expect, jest, test } from '@jest/globals';
import {
  ANN,
  chatApp,
  disconnect,
  eventually,
  onEachStore,
  runsAnew,
  streaming,
} from './chat-app.js';

const untilStopped = ({ signal }) => once(signal, 'abort').then(() => 'so far');

/** Starts `run`, and resolves once its work has begun. */
async function begun(app, caller, work = untilStopped) {
  let turn;
  const result = app.turns.run(caller, (given) => work((turn = given)));
  await eventually(() => turn);
  return { turn, result };
}

onEachStore((instances) => {
  test('queued prompts run in the order in which they came, the same words too', async () => {
    const order = [];
    const handler = (req, res) => order.push(req.get('x-number')) > 1 && res.send('done');
    const { one, two } = await instances({ onBusy: 'queue', handler });
    const { res } = await streaming(one, 'hi', { headers: { 'X-Number': '0' } });
    const clients = [];
    for (const [at, app] of [two, one, two, one].entries()) {
      const queued = app.nextDecision('queue');
      clients.push(app.prompt('hi', { headers: { 'X-Number': String(at + 1) } }));
      await queued;
    }
    await disconnect(clients.splice(1, 1)[0], await one.arrived(one === two ? 3 : 2));
    expect(order).toEqual(['0']);
    res.end();
    await Promise.all(clients.map(({ done }) => done));
    expect(order).toEqual(['0', '1', '3', '4']);
  });

  test('a burst of messages on one instance runs in order', async () => {
    const { one } = await instances({ onBusy: 'queue' });
    const order = [];
    const results = [];
    for (let number = 0; number < 30; number += 1) {
      results.push(one.turns.run(ANN, () => order.push(number)));
      if (number % 3 === 0) await new Promise(setImmediate);
    }
    await Promise.all(results);
    expect(order).toEqual([...Array(30).keys()]);
  });

  test('in a queue, a keyed copy joins its prompt, and takes over if that one leaves', async () => {
    const { one, two } = await instances({ onBusy: 'queue' });
    const first = await streaming(one, 'hi', { key: 'a' });
    await two.prompt('hi', { key: 'a' }).until('one;');
    const leaver = one.prompt('next', { key: 'b' });
    await one.decided('turn_queued');
    const copy = two.prompt('next', { key: 'b' });
    await two.resume().response;
    leaver.req.destroy();
    await two.decided('turn_queued', one === two ? 2 : 1);
    first.res.end();
    (await two.run(one === two ? 2 : 1)).res.send('second');
    expect((await copy.done).text).toBe('second');
  });

  test('a prompt interrupts the running turn first, and its copy joins it', async () => {
    const { one, two } = await instances({ onBusy: 'interrupt', maxTurnsPerPrincipal: 1 });
    const first = await streaming(one);
    const second = await streaming(two, 'other');
    expect([first.turn.signal.aborted, (await first.client.done).text]).toEqual([true, 'one;']);
    await one.prompt('other').until('one;');
    expect([one.reasons(), second.turn.signal.aborted]).toEqual([['interrupted'], false]);
  });

  test('run holds the session in every tenant, and can be stopped', async () => {
    const { one, two } = await instances();
    const { turn, result } = await begun(one, ANN);
    const tenant = { headers: { 'X-Tenant': 'acme' } };
    expect((await two.prompt('hi', tenant).done).code).toBe('turn_in_progress');
    expect(await two.turns.run({ ...ANN, tenant: 'acme' }, () => 1)).toMatchObject({
      outcome: 'refused',
      code: 'turn_in_progress',
      retryAfterMs: 1000,
    });
    expect((await two.resume().done).status).toBe(204);
    expect(await two.stop(tenant)).toEqual({ stopped: true });
    expect(await result).toEqual({ outcome: 'stopped', reason: 'stopped', value: 'so far' });
    expect(one.ended).toMatchObject([{ id: turn.id, reason: 'stopped' }]);

    await streaming(two, 'hi', tenant);
    expect((await one.turns.run(ANN, () => 1)).code).toBe('turn_in_progress');
    expect(await one.turns.run({ ...ANN, tenant: 'other' }, () => 1)).toEqual({
      outcome: 'ran',
      value: 1,
    });
  });
});

test('32 prompts wait, and the next gets 429', async () => {
  const app = await chatApp({ onBusy: 'queue' });
  for (let count = 0; count < 33; count += 1) app.prompt();
  await app.decided('turn_queued', 32);
  expect(await app.prompt().done).toMatchObject({ status: 429, code: 'turn_queue_full' });
});

test('Stop ends the running turn, and the queue moves on', async () => {
  const app = await chatApp({ onBusy: 'queue' });
  await streaming(app);
  app.prompt();
  await app.decided('turn_queued');
  await app.stop();
  expect((await app.run(2)).turn.signal.aborted).toBe(false);
});

describe('run', () => {
  test('passes a throw on, and frees the session', async () => {
    const app = await chatApp();
    await expect(app.turns.run(ANN, () => JSON.parse('{'))).rejects.toThrow('JSON');
    expect([app.reasons(), await runsAnew(app)]).toEqual([['failed'], true]);
    expect((await app.turns.run({ principal: 'ann' }, () => 1)).code).toBe('turn_session_missing');
  });

  test('holds the session for stopped work until it settles, while only the latest interrupter waits', async () => {
    const app = await chatApp({ onBusy: 'interrupt' });
    let settle;
    const { turn, result } = await begun(
      app,
      ANN,
      () => new Promise((_, reject) => (settle = reject)),
    );
    const second = app.prompt('second');
    await once(turn.signal, 'abort');
    app.prompt('third');
    expect((await second.done).code).toBe('turn_stopped');
    expect(app.runs).toEqual([]);
    settle(turn.signal.reason);
    expect(await result).toEqual({ outcome: 'stopped', reason: 'interrupted' });
    expect((await app.run(1)).req.body.text).toBe('third');
  });

  test('gives up on stopped work after 5 s', async () => {
    const app = await chatApp();
    const { result } = await begun(app, ANN, () => new Promise(() => {}));
    const { setTimeout } = globalThis;
    const hastened = (call, ms, ...args) => setTimeout(call, ms === 5000 ? 1 : ms, ...args);
    jest.spyOn(globalThis, 'setTimeout').mockImplementation(hastened);
    expect(await app.stop()).toEqual({ stopped: true });
    expect(await result).toEqual({ outcome: 'stopped', reason: 'stopped' });
  });
});
