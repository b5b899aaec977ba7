import type { Awaitable } from '../awaitable.js';
import { type Id, idOf } from './identity.js';

/** Checks a bearer token, and returns null for a bad one. A team's shared key has no principal. */
export type VerifyToken = (
  token: string,
) => Awaitable<{ principal?: Id; scopes?: readonly string[] } | null | undefined>;

export interface Grant {
  principal: string | undefined;
  scopes: string[];
}

/** What a token grants, or undefined for a bad one. Rejects if `verifyToken` throws. */
export async function grantOf(verifyToken: VerifyToken, token: string): Promise<Grant | undefined> {
  const result = await verifyToken(token);
  if (!result) return undefined;
  return { principal: idOf(result.principal), scopes: [...(result.scopes ?? [])] };
}
