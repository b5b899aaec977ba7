import { hash } from 'node:crypto';
import { type Caller, budgetOwnerOf } from '../registry/caller.js';

/** One keyed write, as the policy sees it. */
export interface Write {
  owner: string;
  session: string | undefined;
  /** Whose limits it counts against: the principal, or else the address. */
  holder: string;
  /** Names its record. It stands for the owner, session, target and key, and reveals none. */
  id: string;
  /** The fingerprint of its query and body. */
  request: string;
}

export interface Rules {
  ttlMs: number;
  waitMs: number;
  maxKeysPerSession: number;
  maxResponseBytes: number;
}

export type Answer = {
  /** Everything but the bytes, in a form that only its writer reads. */
  head: string;
  body: Buffer;
  /** The digest of a request body that was not parsed, or else empty. */
  upload: string;
};

/** A write's record in the store. `token` tells one claim on a key from the next. */
export type Stored = { token: string; request: string } & (
  | { state: 'running' }
  /** Its answer has begun, and counts as broken off after `aliveUntil`. */
  | { state: 'accepted'; aliveUntil: number }
  | ({ state: 'done' } & Answer)
  | { state: 'lost' }
);

export function writeOf(caller: Caller, target: string, key: string, request: string): Write {
  const { owner, session } = caller;
  const id = hash('sha256', JSON.stringify([owner, session, target, key]), 'base64url');
  return { owner, session, holder: budgetOwnerOf(caller), id, request };
}
