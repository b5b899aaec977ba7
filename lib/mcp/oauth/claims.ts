import type { VerifiedToken } from '../../registry/bearer.js';

/** Reads a JWT's payload. Issuers differ in where they put the scopes and the client. */
export function verifiedTokenOf(payload: Record<string, unknown>): VerifiedToken {
  const { scope, scp, client_id, azp, cid, exp } = payload;
  return {
    clientId: [client_id, azp, cid].find(isText),
    scopes: [scope, scp].flat().flatMap((each) => (isText(each) && each.match(/\S+/g)) || []),
    expiresAt: typeof exp === 'number' ? exp : undefined,
    extra: payload,
  };
}

function isText(value: unknown): value is string {
  return typeof value === 'string';
}
