import { hash } from 'node:crypto';
import type { Request } from 'express';

export const ANONYMOUS = 'anonymous';

const CREDENTIAL_WORDS = [
  'auth(?:orization|entication|enticated)?',
  '(?:api|access|app|client|functions|private|secret|subscription)[-_]?key',
  '(?:auth|access|api|id)?token',
  'secret|password|credentials?|jwt|oidc|principal|email',
  'user(?:name|id)?',
];
const CREDENTIAL = new RegExp(`(?:^|[-_])(?:${CREDENTIAL_WORDS.join('|')})(?:$|[-_])`);
/** These only look like credentials, and may change between a request and its retry. */
const LOOKALIKE = /[cx]srf|forgery|verification|captcha|idempoten|user[-_]agent|^sec-/;

/** Whose data a request with no principal is: a hash of the credentials that it presents. */
export function credentialOwner(req: Request): string {
  const credentials = credentialHeaders(req) || sessionCookie(req) || req.headers.cookie;
  return credentials ? `credentials:${hash('sha256', credentials, 'base64url')}` : ANONYMOUS;
}

/** The token of an `Authorization: Bearer` header, whose scheme has any case (RFC 9110 §11.1). */
export function bearerOf(req: Request): string | undefined {
  return /^bearer[ \t]+(.+)$/i.exec(req.headers.authorization ?? '')?.[1];
}

function credentialHeaders(req: Request): string {
  const lines: string[] = [];
  for (const name in req.headers) {
    if (!CREDENTIAL.test(name) || LOOKALIKE.test(name)) continue;
    const value = (name === 'authorization' && bearerOf(req)) || req.headers[name];
    if (value) lines.push(`${name}: ${String(value)}`);
  }
  return lines.sort().join('\n');
}

/** express-session makes up a new id for each request that brings no cookie. */
function sessionCookie(req: Request & { sessionID?: unknown }): string | undefined {
  const id = req.sessionID;
  const carried = typeof id === 'string' && req.headers.cookie?.includes(encodeURIComponent(id));
  return carried ? `\nsession: ${id}` : undefined;
}
