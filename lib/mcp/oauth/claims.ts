import type { VerifiedToken } from '../../registry/bearer.js';

/** Reads a JWT's payload. Issuers differ in where they put the scopes and the client. */
export function verifiedTokenOf(payload: Record<string, unknown>): VerifiedToken {
  const { scope, scp, client_id, azp, cid, exp } = payload;
  return {
    clientId: [client_id, azp, cid].find(isText),
    scopes: scopesIn(scope, scp),
    expiresAt: typeof exp === 'number' ? exp : undefined,
    extra: payload,
  };
}

/** A verifier may hand on a JWT's `scope` as it is, which is one text and not a list. */
export function scopesOf({ scopes }: VerifiedToken): string[] {
  return isText(scopes) ? scopesIn(scopes) : [...(scopes ?? [])];
}

function scopesIn(...claims: unknown[]): string[] {
  return claims.flat().flatMap((each) => (isText(each) && each.match(/\S+/g)) || []);
}

function isText(value: unknown): value is string {
  return typeof value === 'string';
}
