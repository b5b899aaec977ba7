import { createHash, randomUUID } from 'node:crypto';
import express from 'express';
import { exportJWK, generateKeyPair, SignJWT } from 'jose';

/**
 * An authorization server with registration, PKCE, resource indicators and refresh, at which "ann"
 * agrees to everything. `log` lists its grants, and `fetches` counts the requests for its documents.
 */
export async function mockIssuer(
  serve,
  { path = '', document = '/.well-known/oauth-authorization-server', now = Date.now } = {},
) {
  const app = express().use(express.json(), express.urlencoded({ extended: false }));
  const origin = await serve(app);
  const grants = new Map();
  const issuer = {
    url: origin + path,
    log: [],
    keys: [],
    fetches: 0,
    down: false,
    /** Changes to its discovery document. */
    says: {},
    async rotate() {
      const kid = randomUUID();
      const { privateKey, publicKey } = await generateKeyPair('ES256');
      issuer.keys.unshift({ kid, privateKey, jwk: { ...(await exportJWK(publicKey)), kid } });
    },
    mint(claims, header = {}, key = issuer.keys[0]) {
      const exp = Math.floor(now() / 1000) + 3600;
      return new SignJWT({ iss: issuer.url, sub: 'ann', jti: randomUUID(), exp, ...claims })
        .setProtectedHeader({ alg: 'ES256', kid: key.kid, ...header })
        .sign(key.privateKey);
    },
  };
  await issuer.rotate();

  app.get([document, '/keys'], (_req, res, next) => {
    issuer.fetches += 1;
    if (issuer.down) res.sendStatus(502);
    else next();
  });
  app.get('/keys', (_req, res) => res.json({ keys: issuer.keys.map(({ jwk }) => jwk) }));
  app.get(document, (_req, res) =>
    res.json({
      issuer: issuer.url,
      jwks_uri: `${origin}/keys`,
      authorization_endpoint: `${origin}/authorize`,
      token_endpoint: `${origin}/token`,
      registration_endpoint: `${origin}/register`,
      response_types_supported: ['code'],
      grant_types_supported: ['authorization_code', 'refresh_token'],
      code_challenge_methods_supported: ['S256'],
      token_endpoint_auth_methods_supported: ['none'],
      ...issuer.says,
    }),
  );
  app.post('/register', ({ body }, res) => res.status(201).json({ ...body, client_id: 'app' }));
  app.get('/authorize', (req, res) => {
    const query = Object.fromEntries(new URL(req.url, origin).searchParams);
    const code = randomUUID();
    grants.set(code, query);
    issuer.log.push(`login: ${query.scope}`);
    res.redirect(`${query.redirect_uri}?code=${code}`);
  });
  app.post('/token', async ({ body }, res) => {
    const grant = grants.get(body.code ?? body.refresh_token);
    const proof = createHash('sha256')
      .update(body.code_verifier ?? '')
      .digest('base64url');
    if (!grant || (body.code && proof !== grant.code_challenge)) {
      return res.status(400).json({ error: 'invalid_grant' });
    }
    if (!body.code) issuer.log.push('refresh');
    const refresh_token = randomUUID();
    grants.set(refresh_token, grant);
    const { scope, resource: aud, client_id } = grant;
    const access_token = await issuer.mint({ scope, aud, client_id });
    return res.json({ token_type: 'Bearer', access_token, refresh_token, scope });
  });
  return issuer;
}

/** A client's OAuth state. Its browser is one request, whose redirect it reads and does not follow. */
export function authProvider() {
  const saved = {};
  const redirectUrl = 'http://127.0.0.1/callback';
  const provider = {
    redirectUrl,
    clientMetadata: { redirect_uris: [redirectUrl], token_endpoint_auth_method: 'none' },
    async redirectToAuthorization(url) {
      const { headers } = await fetch(url, { redirect: 'manual' });
      saved.code = new URL(headers.get('location')).searchParams.get('code');
    },
    /** Runs the step, and again after a log-in if it began one. */
    async loggingIn(step, finish) {
      saved.code = undefined;
      try {
        return await step();
      } catch (error) {
        if (!saved.code) throw error;
        await finish(saved.code);
        return step();
      }
    },
  };
  for (const name of ['clientInformation', 'tokens', 'codeVerifier', 'discoveryState']) {
    provider[name] = () => saved[name];
    provider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) =>
      void (saved[name] = value);
  }
  return provider;
}
