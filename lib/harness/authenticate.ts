import type { Request } from 'express';
import type { Awaitable } from '../awaitable.js';
import type { Caller } from '../registry/caller.js';
import { bearerOf } from '../registry/credentials.js';
import { grantOf } from '../registry/verify-token.js';
import type { HarnessSettings } from './options.js';
import { Refusal } from './refusal.js';

/** Who is calling. With `verifyToken`, a missing or bad bearer token is refused. */
export function authenticate(
  { core, verifyToken }: HarnessSettings,
  req: Request,
): Awaitable<Caller> {
  const caller = core.callers.callerOf(req);
  if (!verifyToken) return caller;
  const token = bearerOf(req);
  const advice = "Tell the user to check the variable that the hook's tokenEnv names.";
  if (!token) throw new Refusal('invalid_token', `The request has no bearer token. ${advice}`);
  return grantOf(verifyToken, token).then(
    (grant) => {
      if (!grant) throw new Refusal('invalid_token', `The bearer token is not valid. ${advice}`);
      return core.callers.callerOf({ ...caller, principal: grant.principal ?? caller.principal });
    },
    (error: unknown) => {
      // The error may quote the token, and its message goes to the log.
      const cause = new Error(String(error).replaceAll(token, '<token>'));
      throw new Refusal('verify_token_failed', "The server's verifyToken failed.", { cause });
    },
  );
}
