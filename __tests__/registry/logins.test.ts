import { clerkMiddleware } from '@clerk/express';
import { expect, test } from '@jest/globals';
import express from 'express';
import { auth } from 'express-oauth2-jwt-bearer';
import session from 'express-session';
import { exportSPKI, generateKeyPair, SignJWT } from 'jose';
import request from 'supertest';
import { floodGuard, idempotencyKey } from 'sessionward';
import { testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';

const secret = 'a secret for tests, of enough length';
const issuer = 'http://127.0.0.1/';
/** Clerk marks the kind of each token in its header. */
const CLERK_SESSION_TOKEN = 'cl_B7d4PD111AAA';

async function bearer(claims, alg, key) {
  const token = await new SignJWT({ jti: crypto.randomUUID(), ...claims })
    .setProtectedHeader({ alg, typ: 'JWT', kid: 'key', cat: CLERK_SESSION_TOKEN })
    .setIssuer(issuer)
    .setIssuedAt()
    .setNotBefore('-1m')
    .setExpirationTime('1h')
    .sign(key);
  return { Authorization: `Bearer ${token}` };
}

const LOGINS = {
  async clerk() {
    const { publicKey, privateKey } = await generateKeyPair('RS256');
    process.env.CLERK_TELEMETRY_DISABLED = '1';
    const middleware = clerkMiddleware({
      jwtKey: await exportSPKI(publicKey),
      secretKey: 'sk_test_dummy',
      publishableKey: `pk_test_${btoa('127.0.0.1$')}`,
      apiUrl: await serve((_req, res) => res.writeHead(500).end()),
    });
    return {
      middleware,
      signIn: (sub) => bearer({ sub, sid: `sess_${sub}` }, 'RS256', privateKey),
    };
  },
  'express-oauth2-jwt-bearer': () => ({
    middleware: auth({ issuer, audience: 'api', secret, tokenSigningAlg: 'HS256' }),
    signIn: (sub) => bearer({ sub, aud: 'api' }, 'HS256', new TextEncoder().encode(secret)),
  }),
  'express-session': () => ({
    middleware: session({ secret, resave: false, saveUninitialized: false }),
    async signIn(user, app) {
      const { headers } = await request(app).post(`/login/${user}`);
      return { Cookie: headers['set-cookie'][0].split(';')[0] };
    },
  }),
};

test.each(Object.keys(LOGINS))(
  'behind %s, a retry after a new sign-in is replayed, and each user has a budget',
  async (name) => {
    const { registry, warnings } = testRegistry();
    const { middleware, signIn } = await LOGINS[name]();
    const app = express()
      .use(middleware)
      .post('/login/:user', (req, res) => res.json((req.session.userId = req.params.user)))
      .use(idempotencyKey({ registry }), floodGuard({ registry, blockAfter: 1 }))
      .use((req, res) => res.json(registry.callerOf(req).principal));
    const post = async (user, key) =>
      request(app)
        .post('/chat')
        .set(await signIn(user, app))
        .set('Idempotency-Key', key);

    expect((await post('user_ann', 'k')).body).toBe('user_ann');
    expect((await post('user_ann', 'k')).headers['idempotent-replayed']).toBe('true');
    expect((await post('user_ann', 'another')).status).toBe(429);
    expect((await post('user_bob', 'k')).body).toBe('user_bob');
    expect(warnings).toEqual([]);
  },
);
