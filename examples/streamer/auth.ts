import { hash, randomBytes, timingSafeEqual } from 'node:crypto';
import type { Request, RequestHandler } from 'express';
import { Refusal } from './refusal.js';
import type { Sessions } from './sessions.js';

/** The one person who uses this server. Put your own users in `requireOperator`. */
export const OPERATOR = 'operator';

export function newToken(): string {
  return randomBytes(24).toString('base64url');
}

/** SameSite takes no notice of ports, so other local pages would otherwise pass with the cookie. */
export function requireOrigin(origins: string[]): RequestHandler {
  return ({ headers: { origin } }, _res, next) => {
    if (origin === undefined || origins.includes(origin)) return next();
    throw new Refusal(403, 'origin_not_allowed', 'Only the page at ORIGIN may call this server.');
  };
}

export function createAuth(token: string, sessions: Sessions) {
  const cookie = newToken();

  function isOperator(req: Request): boolean {
    return matches(bearerOf(req), token) || matches(cookieOf(req), cookie);
  }

  const requireOperator: RequestHandler = (req, res, next) => {
    if (!isOperator(req)) throw new Refusal(401, 'unauthorized', 'The token is missing or wrong.');
    res.locals.principal = OPERATOR;
    next();
  };

  /** Lets in one session's child, or the operator acting as that child. */
  const requireAgent: RequestHandler<{ sessionId: string }> = (req, res, next) => {
    const session = sessions.find(req.params.sessionId);
    if (!session || session.state === 'ended') throw notThisAgent();
    if (!matches(bearerOf(req), session.token) && !isOperator(req)) throw notThisAgent();
    res.locals.principal = session.principal;
    next();
  };

  const signIn: RequestHandler = (req, res) => {
    const secure = req.headers.origin?.startsWith('https:');
    res.cookie(cookieName(req), cookie, { httpOnly: true, sameSite: 'strict', secure });
    res.status(204).end();
  };

  return { requireOperator, requireAgent, signIn };
}

function notThisAgent(): Refusal {
  return new Refusal(401, 'unauthorized', 'This route needs the token of its own live session.');
}

function bearerOf(req: Request): string | undefined {
  return /^Bearer +(\S+)$/i.exec(req.headers.authorization ?? '')?.[1];
}

/** Browsers share cookies between ports, so two streamers on one host need two names. */
function cookieName(req: Request): string {
  return `streamer-${req.socket.localPort}`;
}

function cookieOf(req: Request): string | undefined {
  return new RegExp(`(?:^|; *)${cookieName(req)}=([\\w-]+)`).exec(req.headers.cookie ?? '')?.[1];
}

function matches(given: string | undefined, secret: string): boolean {
  const digest = (text: string) => hash('sha256', text, 'buffer');
  return given !== undefined && timingSafeEqual(digest(given), digest(secret));
}
