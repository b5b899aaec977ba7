import type { Request } from 'express';
import { Refusal as Refused } from '../refusal.js';
import { bearerCheck } from '../registry/bearer.js';
import type { Caller } from '../registry/caller.js';
import { bearerOf } from '../registry/credentials.js';
import type { HarnessSettings } from './options.js';
import { Refusal } from './refusal.js';

/** Who is calling. With `verifyToken`, a missing or bad bearer token is refused. */
export async function authenticate(
  { core, verifyToken }: HarnessSettings,
  req: Request,
): Promise<Caller> {
  if (!verifyToken) return core.callers.callerOf(req);
  const grant = await bearerCheck(core, verifyToken, 'hooks')(bearerOf(req), req);
  if (!(grant instanceof Refused)) return core.callers.callerOf(req, grant);
  if (grant.code === 'verify_token_failed')
    throw new Refusal(grant.code, "The server's verifyToken failed.");
  const advice = "Tell the user to check the variable that the hook's tokenEnv names.";
  const problem =
    grant.code === 'token_required' ? 'The request has no bearer token.' : grant.detail;
  throw new Refusal('invalid_token', `${problem} ${advice}`);
}
