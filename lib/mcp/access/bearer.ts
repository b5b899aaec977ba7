import type { Request } from 'express';
import { andThen, type Awaitable } from '../../awaitable.js';
import { bearerOf } from '../../registry/credentials.js';
import { bearerCheck, type Grant } from '../../registry/bearer.js';
import { principalOwner } from '../../store/owner.js';
import type { McpSettings } from '../options.js';
import { Refusal, unavailable } from '../protocol/refusals.js';
import type { Visit } from './visit.js';

const TOKEN_REQUIRED = new Refusal(401, 'token_required', 'Send "Authorization: Bearer <token>".', {
  headers: { 'WWW-Authenticate': 'Bearer realm="mcp"' },
});

const INVALID_TOKEN = new Refusal(401, 'invalid_token', 'The bearer token is not valid.', {
  headers: { 'WWW-Authenticate': 'Bearer realm="mcp", error="invalid_token"' },
});

/** Not a 401, which would make the client throw away a token that may be good. */
const VERIFIER_FAILED = unavailable(
  'verify_token_failed',
  'The token could not be checked. Try again shortly.',
);

/** The bearer check. It fills in the visit, so that a later refusal names the right caller. */
export function authenticate(settings: McpSettings, visit: Visit): Awaitable<Refusal | undefined> {
  if (!settings.verifyToken) return undefined;
  const token = bearerOf(visit.req);
  if (token === undefined) {
    if (!settings.pairing) return TOKEN_REQUIRED;
    visit.mustPair = true;
    return undefined;
  }
  return andThen(verify(settings, token, visit.req), (grant) => {
    if (grant === undefined || grant instanceof Refusal) return grant ?? INVALID_TOKEN;
    applyGrant(visit, token, grant);
    return undefined;
  });
}

/** What a token grants: undefined for a bad one, and a refusal if there is no telling. */
export async function verify(
  { core, verifyToken }: McpSettings,
  token: string,
  req: Request,
): Promise<Grant | Refusal | undefined> {
  const grant = await bearerCheck(core, verifyToken!, 'mcp')(token, req);
  if ('token' in grant) return grant;
  return grant.code === 'verify_token_failed' ? VERIFIER_FAILED : undefined;
}

export function applyGrant(visit: Visit, token: string, { principal, claims }: Grant): void {
  if (principal !== undefined) {
    visit.caller = { ...visit.caller, principal, owner: principalOwner(principal) };
  }
  // Without an authInfo, the v2 SDK skips its per-tool scope checks.
  visit.authInfo = {
    token,
    clientId: principal ?? '',
    scopes: [...(claims.scopes ?? [])],
    extra: { sub: principal },
  };
  visit.mustPair = false;
}
