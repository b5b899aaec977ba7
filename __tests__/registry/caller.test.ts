import { describe, expect, test } from '@jest/globals';
import express from 'express';
import session from 'express-session';
import request from 'supertest';
import { testRegistry } from '../support/registry.js';

function setUp({ attach: { locals, ...attach } = {}, before = [], ...options } = {}) {
  const context = testRegistry(options);
  const show = (req, res) => {
    Object.assign(res.locals, locals);
    res.json(context.registry.callerOf(Object.assign(req, attach)));
  };
  const app = express()
    .use([...before, (_req, _res, next) => next()])
    .get('/chats/:sessionId', show)
    .use(show);
  const callerAt = async (path, headers = {}) => (await request(app).get(path).set(headers)).body;
  const ownerOf = async (headers) => (await callerAt('/', headers)).owner;
  return { ...context, app, callerAt, ownerOf };
}

describe('principal', () => {
  class ObjectId {
    toString = () => '65f0';
  }

  test.each([
    [{ user: { id: 'ann' } }, 'ann'],
    [{ user: { id: 0 } }, '0'],
    [{ user: { id: 7n } }, '7'],
    [{ user: { _id: new ObjectId() } }, '65f0'],
    [{ user: { id: Buffer.from([0xff, 0xfe]) } }, 'fffe'],
    [{ user: { id: null, sub: 'ann' } }, 'ann'],
    [{ auth: { sub: 'ann' } }, 'ann'],
    [{ auth: { payload: { sub: 'ann' } } }, 'ann'],
    [{ auth: { clientId: 'app', extra: { sub: 'ann' } } }, 'ann'],
    [{ auth: { extra: { userId: 12 } } }, '12'],
    [{ auth: { id: 'ann' } }, 'ann'],
    [{ auth: () => ({ userId: 'ann' }) }, 'ann'],
    [{ user: { uid: 'ann' } }, 'ann'],
    [{ userId: 'ann' }, 'ann'],
    [{ session: { id: 'not the user', userId: 'ann' } }, 'ann'],
    [{ session: { user: { id: 'ann' } } }, 'ann'],
    [{ session: { user: 'ann' } }, 'ann'],
    [{ session: { passport: { user: 'ann' } } }, 'ann'],
    [{ oidc: { user: { sub: 'ann' } } }, 'ann'],
    [{ locals: { user: { id: 'ann' } } }, 'ann'],
    [{ locals: { session: { user: { id: 'ann' }, session: { id: 'not the user' } } } }, 'ann'],
  ])('is found in source %#', async (attach, principal) => {
    const { callerAt, warnings } = setUp({ attach });
    expect((await callerAt('/')).principal).toBe(principal);
    expect(warnings).toEqual([]);
  });

  test.each([
    [{ auth: { clientId: 'app' } }],
    [{ user: { id: { tenant: 1 } } }],
    [{ auth: { user: 'staging', password: 'shared' } }],
  ])('is absent from %j, with one warning', async (attach) => {
    const { callerAt, warnings } = setUp({ attach });
    await callerAt('/');
    expect((await callerAt('/')).principal).toBeUndefined();
    expect(warnings).toEqual(['principal_not_found']);
  });

  test.each([
    [{ Authorization: 'Bearer t' }, ['principal_not_found']],
    [{ 'X-API-Key': 'k' }, ['principal_not_found']],
    [{ Cookie: 'sid=1' }, ['principal_not_found']],
    [{ Cookie: '_ga=1' }, []],
    [{}, []],
  ])('being absent beside %j gives the warnings %j', async (headers, expected) => {
    const { callerAt, warnings } = setUp({ attach: { session: { id: 'not a user' } } });
    await callerAt('/', headers);
    expect((await callerAt('/', headers)).principal).toBeUndefined();
    expect(warnings).toEqual(expected);
  });

  test.each([[Promise.resolve('ann')], [{ id: 'ann' }]])(
    'that is %p is ignored aloud from identify, and refused in a plain caller',
    async (principal) => {
      const { callerAt, registry, warnings } = setUp({ identify: () => ({ principal }) });
      expect((await callerAt('/')).principal).toBeUndefined();
      expect(warnings).toEqual(['id_unusable']);
      expect(() => registry.callerOf({ principal })).toThrow('a promise or a whole object');
    },
  );
});

test.each([
  ['/chats/s1', { 'X-Session-Id': 'other' }, { session: 's1' }],
  ['/api/Sessions/a%20b/input?x=1', { 'X-Session-Id': 'other' }, { session: 'a b' }],
  ['/sessions/%E0%A4%A', {}, { session: expect.any(String) }],
  ['/?next=/sessions/s1', { 'Mcp-Session-Id': 'm1' }, {}],
  ['/', { 'X-Session-Id': 's1', 'X-Agent-Id': 'a1' }, { session: 's1', agent: 'a1' }],
  ['/', { 'X-Session-Id': '', 'X-Claude-Code-Session-Id': 's1' }, { session: 's1' }],
  ['/', { 'X-Claude-Code-Agent-Id': 'a1' }, { agent: 'a1' }],
  ['/', { 'Session-Id': 's1', 'Thread-Id': 't1' }, { session: 's1', agent: 't1' }],
  ['/', { 'Session-Id': 's1', 'Thread-Id': 's1' }, { session: 's1' }],
])('reads the session and agent of %s with %j', async (path, headers, expected) => {
  const caller = await setUp().callerAt(path, headers);
  expect(caller).toEqual({ owner: 'anonymous', address: '127.0.0.1', ...expected });
});

test('a very long id stands as a short one, the same from a request or an object', async () => {
  const { callerAt, registry } = setUp();
  const long = 's'.repeat(5000);
  const caller = await callerAt('/', { 'X-Session-Id': long });
  expect(caller.session.length).toBeLessThan(64);
  expect(registry.callerOf({ session: long }).session).toBe(caller.session);
  expect(registry.callerOf({ session: `${long}x` }).session).not.toBe(caller.session);
  expect(registry.callerOf(caller)).toEqual(caller);
});

test('identify overrides the fields that it gives, and only those', async () => {
  const { callerAt } = setUp({ identify: () => ({ principal: 42, agent: 'mine' }) });
  const caller = await callerAt('/sessions/s1', { 'X-Agent-Id': 'claimed' });
  expect(caller).toMatchObject({ principal: '42', session: 's1', agent: 'mine' });
});

test('an async identify fails the request, rather than making everyone anonymous', async () => {
  const { app } = setUp({ identify: async () => ({ principal: 'ann' }) });
  expect((await request(app).get('/').expect(500)).text).toContain('must not be async');
});

describe('with no principal, the owner', () => {
  test.each([
    'Authorization',
    'X-API-Key',
    'Apikey',
    'X-Auth-Token',
    'X-Forwarded-User',
    'X-User-Id',
    'Ocp-Apim-Subscription-Key',
    'Cf-Access-Jwt-Assertion',
    'X-Hub-Secret',
    'Cookie',
  ])('depends on %s, and does not reveal it', async (name) => {
    const { ownerOf } = setUp();
    const owner = await ownerOf({ [name]: 'secret-one' });
    expect(await ownerOf({ [name]: 'secret-one' })).toBe(owner);
    expect(await ownerOf({ [name]: 'secret-two' })).not.toBe(owner);
    expect(owner).not.toContain('secret');
  });

  test.each([
    'X-CSRF-Token',
    'X-XSRF-Token',
    'X-Aws-Waf-Token',
    'Idempotency-Key',
    'User-Agent',
    'Sec-Fetch-User',
  ])('ignores %s', async (name) => {
    expect(await setUp().ownerOf({ [name]: 'value' })).toBe('anonymous');
  });

  test.each(['X-User-Timezone', 'X-Client-Key', 'X-Device-Token', 'Proxy-Authorization'])(
    'still depends on the cookie beside a shared %s',
    async (name) => {
      const { ownerOf } = setUp();
      expect(await ownerOf({ [name]: 'same', Cookie: 'id=ann' })).not.toBe(
        await ownerOf({ [name]: 'same', Cookie: 'id=bob' }),
      );
    },
  );

  test('ignores header order, the case of "Bearer", and cookies beside a credential', async () => {
    const { ownerOf } = setUp();
    expect(await ownerOf({ Authorization: 'Bearer t', 'X-API-Key': 'k', Cookie: 'a=1' })).toBe(
      await ownerOf({ 'X-API-Key': 'k', Authorization: 'bearer  t', Cookie: 'a=2' }),
    );
  });

  test('ignores the order of cookies, and those that say nothing of the caller', async () => {
    const { ownerOf } = setUp();
    const incidental = '_ga=2; _ga_X1=2; AWSALB=2; __cf_bm=2; XSRF-TOKEN=2; OptanonConsent=2';
    expect(await ownerOf({ Cookie: `b=1;${incidental};  a=1` })).toBe(
      await ownerOf({ Cookie: 'a=1; b=1; _ga=1' }),
    );
  });

  test.each(['CF_Authorization', 'AWSELBAuthSessionCookie-0', '_gateway_session', 'router', 'x'])(
    'depends on the cookie %s',
    async (name) => {
      const { ownerOf } = setUp();
      expect(await ownerOf({ Cookie: `${name}=1` })).not.toBe(
        await ownerOf({ Cookie: `${name}=2` }),
      );
    },
  );

  test("is express-session's id once the cookie carries it", async () => {
    const before = [session({ secret: 'test', resave: false, saveUninitialized: true })];
    const { app, ownerOf } = setUp({ before });
    const first = await request(app).get('/');
    expect(first.body.owner).toBe('anonymous');

    const [cookie] = first.headers['set-cookie'][0].split(';');
    const owner = await ownerOf({ Cookie: `${cookie}; theme=dark` });
    expect(await ownerOf({ Cookie: `theme=light; ${cookie}` })).toBe(owner);
    expect(await ownerOf({ Cookie: 'theme=dark' })).not.toBe(owner);
  });
});
