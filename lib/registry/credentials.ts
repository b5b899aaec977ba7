import { hash } from 'node:crypto';
import type { Request } from 'express';

export const ANONYMOUS = 'anonymous';

/** Names that end like this say who is calling, whatever the cookies say. */
const CREDENTIAL = namesWith('$', [
  'auth(?:orization|entication)?',
  '(?:api|access|functions|secret|subscription)[-_]?key',
  '(?:access|api|auth|id|private|session)[-_]?token',
  'jwt(?:[-_]assertion)?',
  'user(?:name|[-_]?id)?|email',
]);
/** These may be credentials, or may be the same for everyone. They tell callers apart too. */
const DOUBTFUL = namesWith('$|[-_]', [
  'auth|token|secret|password|credentials?|jwt|oidc|principal',
  '(?:app|client|private)[-_]?key',
]);
/** These only look like credentials, and may change between a request and its retry. */
const LOOKALIKE = /[cx]srf|forgery|verification|captcha|waf|idempoten|^(?:sec|proxy)-/;

function namesWith(ending: string, words: string[]): RegExp {
  return new RegExp(`(?:^|[-_])(?:${words.join('|')})(?:${ending})`);
}

/** Whose data a request with no principal is: a hash of the credentials that it presents. */
export function credentialOwner(req: Request): string {
  const { headers } = req;
  const lines: string[] = [];
  let identified = false;
  for (const name in headers) {
    const certain = CREDENTIAL.test(name);
    if (!(certain || DOUBTFUL.test(name)) || LOOKALIKE.test(name) || !headers[name]) continue;
    lines.push(`${name}: ${(name === 'authorization' && bearerOf(req)) || String(headers[name])}`);
    identified ||= certain;
  }
  if (!identified && headers.cookie) lines.push(sessionCookie(req) ?? `cookie: ${headers.cookie}`);
  if (lines.length === 0) return ANONYMOUS;
  return `credentials:${hash('sha256', lines.sort().join('\n'), 'base64url')}`;
}

/** The token of an `Authorization: Bearer` header, whose scheme has any case (RFC 9110 §11.1). */
export function bearerOf(req: Request): string | undefined {
  return /^bearer[ \t]+(.+)$/i.exec(req.headers.authorization ?? '')?.[1];
}

/** express-session makes up a new id for each request that brings no cookie. */
function sessionCookie(req: Request & { sessionID?: unknown }): string | undefined {
  const id = req.sessionID;
  const carried = typeof id === 'string' && req.headers.cookie?.includes(encodeURIComponent(id));
  return carried ? `session: ${id}` : undefined;
}
