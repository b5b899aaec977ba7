import type { IncomingMessage } from 'node:http';
import type { Request } from 'express';
import { isPending } from '../awaitable.js';
import { optionError } from '../options.js';
import { principalOwner } from '../store/owner.js';
import { addressOf, UNKNOWN_ADDRESS } from './address.js';
import { ANONYMOUS, credentialOwner } from './credentials.js';
import {
  agentOf,
  type Identity,
  type IdentityInput,
  idOf,
  isAuthenticated,
  principalOf,
  sessionOf,
} from './identity.js';
import type { Warn } from './warnings.js';

export interface Caller extends Identity {
  /** Whose data it is: the principal, else a hash of the credentials, else "anonymous". */
  owner: string;
  /** Whose budget it is when there is no principal. IPv6 clients are named by prefix. */
  address: string;
}

/** A request, a caller, or just `{ principal, session, agent }`. */
export type CallerLike = IncomingMessage | (IdentityInput & { owner?: string; address?: string });

export type Identify = (req: Request) => IdentityInput | null | undefined;

export interface Callers {
  /** The cheap part of `callerOf`: no hashing and no address. */
  identityOf(this: void, req: Request): Identity;
  callerOf(this: void, source: CallerLike): Caller;
}

export function createCallers(identify: Identify | undefined, warn: Warn): Callers {
  function identityOf(req: Request): Identity {
    const given = identify?.(req);
    if (isPending(given)) throw optionError('createRegistry', '"identify" must not be async');
    const principal = idOf(given?.principal) ?? principalOf(req);
    if (principal === undefined && isAuthenticated(req)) {
      warn(
        'principal_not_found',
        'req.user or req.auth is set, but names no user where sessionward looks. ' +
          'Pass createRegistry({ identify: (req) => ({ principal }) }).',
        req,
      );
    }
    return {
      principal,
      session: idOf(given?.session) ?? sessionOf(req),
      agent: idOf(given?.agent) ?? agentOf(req),
    };
  }

  function callerOf(source: CallerLike): Caller {
    if ('headers' in source) {
      const req = source as Request;
      const { principal, session, agent } = identityOf(req);
      const owner = principal === undefined ? credentialOwner(req) : principalOwner(principal);
      return { principal, owner, address: addressOf(req), session, agent };
    }
    const principal = idOf(source.principal);
    return {
      principal,
      owner: principal === undefined ? (source.owner ?? ANONYMOUS) : principalOwner(principal),
      address: source.address ?? UNKNOWN_ADDRESS,
      session: idOf(source.session),
      agent: idOf(source.agent),
    };
  }

  return { identityOf, callerOf };
}

/** Whose budget a call is. Never a credential: a caller could invent one for each request. */
export function holderOf({ principal, address }: Pick<Caller, 'principal' | 'address'>): string {
  return principal === undefined ? address : principalOwner(principal);
}
