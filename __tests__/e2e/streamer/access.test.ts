import { expect, test } from '@jest/globals';
import { startStreamer } from './start-streamer.js';

const nobody = { authorization: '' };

test('only the page and /healthz are served without the token', async () => {
  const { url, call, newSession } = await startStreamer();
  const { path } = await newSession();
  const routes = ['', '/events', '/approvals', '/hooks/state', '/mcp'].map((end) => path + end);
  for (const route of ['/api/sessions', ...routes]) {
    for (const authorization of ['', 'Bearer wrong']) {
      expect((await call('GET', route, undefined, { authorization })).status).toBe(401);
    }
  }
  expect((await call('GET', '/healthz', undefined, nobody)).body).toEqual({ status: 'ok' });
  expect((await fetch(url)).headers.get('content-security-policy')).toMatch(/default-src 'self'/);
});

test("the page's cookie works from the server's own origin only", async () => {
  const { url, token, call } = await startStreamer();
  const setCookie = (await call('POST', '/api/login')).headers.get('set-cookie');
  expect(setCookie).toMatch(/; HttpOnly; SameSite=Strict$/);
  expect(setCookie).not.toContain(token);

  const cookie = `other=1; ${setCookie.split(';')[0]}`;
  const from = async (origin) =>
    (await call('GET', '/api/sessions', undefined, { ...nobody, cookie, origin })).status;
  expect(await from(url)).toBe(200);
  expect(await from('http://127.0.0.1:1')).toBe(403);
  expect(await from('null')).toBe(403);
});

test('ten wrong tokens shut one address out of the log-in, and right ones do not count', async () => {
  const { call } = await startStreamer();
  const logIn = (address, headers) =>
    call('POST', '/api/login', {}, { 'x-forwarded-for': address, ...headers });
  for (let tries = 0; tries < 10; tries++) {
    expect((await logIn('192.0.2.1')).status).toBe(204);
    expect((await logIn('192.0.2.1', { authorization: 'Bearer wrong' })).status).toBe(401);
  }
  const { status, body, headers } = await logIn('192.0.2.1');
  expect([status, body.code, headers.has('retry-after')]).toEqual([429, 'too_many_logins', true]);
  expect((await logIn('192.0.2.2')).status).toBe(204);
});

test('behind an https ORIGIN the cookie is Secure', async () => {
  const origin = 'https://agents.example';
  const { call } = await startStreamer({ ORIGIN: `${origin}/` });
  const { headers } = await call('POST', '/api/login', {}, { origin });
  expect(headers.get('set-cookie')).toContain('; Secure');
});

test("a child's token opens its own hooks and MCP route, and nothing else", async () => {
  const TOKEN = 'the-token-of-the-operator';
  const { call, newSession } = await startStreamer({ TOKEN });
  const [own, other] = [await newSession(), await newSession()];
  await Promise.all([own.send('run'), other.send('run')]);
  const [approval] = await Promise.all([own, other].map(({ events }) => events.next('approval')));
  const child = own.child();
  const asChild = (method, path, body) =>
    call(method, path, body, { authorization: `Bearer ${child.token}` });

  expect(child.environment).not.toContain(TOKEN);
  const { sessions } = (await asChild('GET', `${own.path}/hooks/state`)).body;
  expect(sessions.map(({ session }) => session)).toEqual([own.id]);
  for (const route of [
    `${own.path}/approvals/${approval.id}`,
    `${own.path}/input`,
    `${other.path}/hooks/claude`,
    `${other.path}/mcp`,
    '/api/sessions',
    '/api/login',
  ]) {
    expect((await asChild('POST', route, { approve: true })).status).toBe(401);
  }
  expect((await call('GET', `${own.path}/approvals`)).body.approvals).toEqual([approval]);

  await call('DELETE', own.path);
  expect((await asChild('GET', `${own.path}/hooks/state`)).status).toBe(401);
});

test('requests and decisions are logged, and no token or cookie is', async () => {
  const TOKEN = 'the-token-of-the-operator';
  const { server, closed, output, call, newSession } = await startStreamer({
    TOKEN,
    LOG_LEVEL: 'debug',
  });
  const cookie = (await call('POST', '/api/login')).headers.get('set-cookie').split(';')[0];
  await call('GET', `/api/sessions?token=${TOKEN}`, undefined, { cookie });
  const { send, events, child } = await newSession();
  await send('A note');
  await events.next('done');
  const secrets = [TOKEN, cookie.split('=')[1], child().token];
  server.kill();
  await closed;

  expect(output.stderr).toContain('"path":"/api/login"');
  expect(output.stderr).toContain('sessionward: harness deny');
  for (const secret of secrets) expect(output.stdout + output.stderr).not.toContain(secret);
});
