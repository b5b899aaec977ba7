import { spawn } from 'node:child_process';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import request from 'supertest';
import { freePort, untilListening } from '../../support/ports.js';

let server, url;

beforeAll(async () => {
  const port = await freePort();
  const env = { ...process.env, PORT: port, WORD_MS: '1' };
  server = spawn(process.execPath, ['--import', 'tsx', join(__dirname, 'server.ts')], {
    env,
    stdio: 'ignore',
  });
  await untilListening(server, port);
  url = `http://127.0.0.1:${port}`;
}, 60_000);
afterAll(() => server.kill());

const messages = [{ id: 'm', role: 'user', parts: [{ type: 'text', text: 'Hello there' }] }];
const prompt = (user, id, base = '/api') =>
  request(url).post(`${base}/chat`).set('X-Test-Login', user).send({ id, messages });
const meter = async (user) => (await request(url).get('/api/usage').set('X-Test-Login', user)).body;
/** The stand-in model counts words: two in the prompt, and 22 in its answer. */
const TOKENS = 24;

test("the meter shows the model's reported usage, and not the estimate", async () => {
  await prompt('pro-ann', 'a').expect(200);
  await prompt('pro-ann', 'b').expect(200);
  const used = 2 * TOKENS;
  expect(await meter('pro-ann')).toMatchObject({ used, limit: 100_000, remaining: 100_000 - used });
});

test('a free plan runs out, in a new chat too', async () => {
  await prompt('free-bob', 'a').expect(200);
  const { body } = await prompt('free-bob', 'b').expect(429);
  expect(body.detail).toContain(`used ${TOKENS} of the 1040 allowed each month`);
  expect((await meter('free-bob')).used).toBe(TOKENS);
});

test("a provider's failure is refunded", async () => {
  expect((await prompt('free-cy', 'a', '/down')).text).toContain('"type":"error"');
  expect((await meter('free-cy')).used).toBe(0);
});
