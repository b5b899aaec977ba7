import { hash } from 'node:crypto';
import { unescape } from 'node:querystring';
import type { Request } from 'express';

const MAX_ID_LENGTH = 128;
const SESSION_IN_PATH = /^[^?]*?\/sessions\/([^/?]+)/i;

/** Who a request says it is. Only `principal` is verified; the others subdivide what it owns. */
export interface Identity {
  principal?: string | undefined;
  session?: string | undefined;
  agent?: string | undefined;
}

/** A string, a number, or an object that prints as its id, such as an ObjectId. */
export type Id = string | number | bigint | { toString(): string } | null | undefined;

export type IdentityInput = { [Field in keyof Identity]?: Id };

interface Authenticated {
  user?: { id?: Id; _id?: Id; sub?: Id } | null;
  auth?: { sub?: Id; payload?: { sub?: Id }; extra?: { sub?: Id; userId?: Id } } | null;
}

/** An id as text. A very long one stands as its hash, so that no caller sizes our keys. */
export function idOf(value: unknown): string | undefined {
  const text = typeof value === 'string' ? value : printed(value);
  if (!text) return undefined;
  return text.length <= MAX_ID_LENGTH ? text : `sha256:${hash('sha256', text, 'base64url')}`;
}

function printed(value: unknown): string | undefined {
  if (typeof value === 'bigint' || Number.isFinite(value)) return String(value);
  if (value instanceof Uint8Array) return Buffer.from(value).toString('hex');
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return undefined;
  const { toString } = value as { toString?: unknown };
  const text: unknown = typeof toString === 'function' ? toString.call(value) : undefined;
  // Every plain object prints alike, which would make all users one.
  return typeof text === 'string' && !text.startsWith('[object ') ? text : undefined;
}

export function principalOf(req: Request): string | undefined {
  const { user, auth } = req as Authenticated;
  const fromUser = user ? (idOf(user.id) ?? idOf(user._id) ?? idOf(user.sub)) : undefined;
  if (fromUser !== undefined || !auth) return fromUser;
  const { sub, payload, extra } = auth;
  return idOf(sub) ?? idOf(payload?.sub) ?? idOf(extra?.sub) ?? idOf(extra?.userId);
}

export function isAuthenticated(req: Request): boolean {
  const { user, auth } = req as Authenticated;
  return Boolean(user ?? auth);
}

export function sessionOf(req: Request): string | undefined {
  const { headers } = req;
  return (
    idOf(req.params?.sessionId) ??
    sessionInPath(req.originalUrl ?? req.url) ??
    idOf(headers['x-session-id'] || headers['x-claude-code-session-id'] || headers['session-id'])
  );
}

/** Under `app.use` there are no route parameters yet. Decoded as Express will decode them. */
function sessionInPath(url: string): string | undefined {
  const segment = SESSION_IN_PATH.exec(url)?.[1];
  return idOf(segment?.includes('%') ? unescape(segment) : segment);
}

export function agentOf({ headers }: Request): string | undefined {
  // Codex's main thread has the id of its session.
  const thread = headers['thread-id'] === headers['session-id'] ? undefined : headers['thread-id'];
  return idOf(headers['x-agent-id'] || headers['x-claude-code-agent-id'] || thread);
}
