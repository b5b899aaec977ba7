import type { Awaitable } from '../../awaitable.js';
import type { RpcRequest } from '../protocol/messages.js';
import { Refusal } from '../protocol/refusals.js';
import type { AuthInfo } from './visit.js';

interface ScopeChallenge {
  scopes: readonly string[];
  errorDescription?: string;
}

/** The v2 SDK hands one to its transport, and leaves the enforcing to it. */
export type ScopeResolver = (context: {
  request: RpcRequest;
  authInfo: AuthInfo | undefined;
}) => Awaitable<ScopeChallenge | undefined>;

/** The 403 of RFC 6750 §3.1, from which a client learns the scopes to ask for. */
export function insufficientScope(challenge: ScopeChallenge, auth: AuthInfo | undefined): Refusal {
  const { scopes, errorDescription = 'Insufficient scope' } = challenge;
  const attributes = {
    error: 'insufficient_scope',
    error_description: errorDescription,
    scope: scopes.join(' '),
    resource_metadata: auth?.resourceMetadataUrl ?? metadataUrlOf(auth?.resource),
  };
  const header = Object.entries(attributes)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}="${value!.replace(/[^ -~]|["\\]/g, '')}"`);
  return new Refusal(403, attributes.error, `${errorDescription}: needs ${attributes.scope}.`, {
    headers: { 'WWW-Authenticate': `Bearer ${header.join(', ')}` },
  });
}

/** RFC 9728 §3.1. */
function metadataUrlOf(resource: URL | undefined): string | undefined {
  if (!resource?.protocol?.startsWith('http')) return undefined;
  const path = resource.pathname.replace(/\/$/, '');
  return `${resource.origin}/.well-known/oauth-protected-resource${path}`;
}
