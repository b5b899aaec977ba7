import { expect, test } from '@jest/globals';
import { login, setUp } from './support/router.js';
import { notification, open, refusalOf, rpc, stateless, toolCall } from './support/wire.js';

const FULL = [503, 'request_limit_reached'];

/** `fill` starts calls to `hold` until one is refused, and resolves to those that are running. */
async function setUpFilling(options) {
  const context = await setUp(options);
  const { events } = context;
  async function fill(send) {
    const running = [];
    for (;;) {
      const response = send(running.length);
      const held = await new Promise((resolve) => {
        events.once('held', resolve);
        response.then(({ ok }) => ok || resolve(undefined)).catch(() => {});
      });
      if (!held) {
        events.removeAllListeners('held');
        expect(await refusalOf(response)).toEqual(FULL);
        return running;
      }
      running.push({ ...held, response });
    }
  }
  return { ...context, fill };
}

async function finishAll(running) {
  for (const { finish } of running) finish('');
  await Promise.all(running.map(async ({ response }) => (await response).text()));
}

test.each([
  ['a principal', login('ann')],
  ['an address', {}],
])('the running stateless calls of %s are bounded, and leave room for others', async (_, own) => {
  const { url, fill } = await setUpFilling();
  const call = (tool, headers) => stateless(url, toolCall(tool), { headers });
  const running = await fill(() => call('hold', own));
  expect(running.length).toBeGreaterThanOrEqual(256);
  expect(running.length).toBeLessThan(400);
  expect((await call('echo', login('bob'))).status).toBe(200);
  await finishAll(running);
  expect((await call('echo', own)).status).toBe(200);
});

test("the bodies of one principal's running calls are bounded, until they are answered", async () => {
  const { url, fill } = await setUpFilling();
  const session = await open(url, login('ann'));
  const text = 'x'.repeat(4e6);
  const running = await fill(() => session.send(toolCall('hold', text)));
  expect(running).toHaveLength(2);
  expect(await session.status()).toBe(200);
  expect(await (await open(url, login('bob'))).call('echo', text)).toHaveLength(4e6);
  await finishAll(running.splice(0, 1));
  expect(await session.call('echo', text)).toHaveLength(4e6);
  await finishAll(running);
});

test('a dense body counts for what it takes on the heap, and not for its bytes', async () => {
  const { url, fill } = await setUpFilling();
  const session = await open(url, login('ann'));
  const input = { rows: Array.from({ length: 100_000 }, () => ({})) };
  const running = await fill(() =>
    session.send(rpc('tools/call', { name: 'hold', arguments: input })),
  );
  expect(running).toHaveLength(2);
  await finishAll(running);
});

test('both eras and all callers share one bound, and the heavy leave room for the light', async () => {
  const { url, fill } = await setUpFilling();
  const hold = toolCall('hold', 'x'.repeat(5e5));
  const held = [];
  for (const index of [0, 1, 2, 3, 4, 5, 6]) {
    const headers = login(`user-${index}`);
    const session = await open(url, headers);
    held.push(
      await fill(() => (index % 2 ? stateless(url, hold, { headers }) : session.send(hold))),
    );
  }
  expect(held.map(({ length }) => length)).toEqual([16, 12, 6, 3, 2, 1, 0]);
  expect((await stateless(url, toolCall('echo'), { headers: login('light') })).status).toBe(200);
  await finishAll(held.flat());
});

test('any number of addresses leave room for a principal', async () => {
  const mount = (app, router) => app.set('trust proxy', true).use('/mcp', router);
  const { url, fill } = await setUpFilling({ mount });
  const text = 'x'.repeat(1e6);
  const running = await fill((index) =>
    stateless(url, toolCall('hold', text), { headers: { 'X-Forwarded-For': `192.0.2.${index}` } }),
  );
  expect(running).toHaveLength(16);
  expect(await (await open(url, login('ann'))).call('echo', text)).toBe(text);
  await finishAll(running);
});

test('the calls of many sessions are bounded together, and a cancel still gets through', async () => {
  const { url, fill } = await setUpFilling();
  const sessions = [await open(url), await open(url)];
  const text = 'x'.repeat(1e5);
  const hold = (index) => sessions[index % 2].send(toolCall('hold', text, undefined, index));
  const running = await fill(hold);
  expect(running.length).toBeLessThan(80);
  await sessions[0].send(notification('notifications/cancelled', { requestId: 0 }));
  expect(await sessions[1].call('echo', text)).toBe(text);
  await finishAll(running);
});

test('a higher maxSessions lets more run', async () => {
  const { url, fill } = await setUpFilling({ maxSessions: 512 });
  const running = await fill(() => stateless(url, toolCall('hold', 'x'.repeat(4e6))));
  expect(running).toHaveLength(4);
  await finishAll(running);
});
