import type { Caller } from '../../registry/caller.js';

/** On whose authority a request acts. It reaches only a server that was built for the same one. */
export type Access =
  /** That of its own credentials, if it has any. */
  | { kind: 'direct'; caller?: undefined; secret?: undefined }
  /** Nobody's. It was let in with no token, and only so that it can pair. */
  | { kind: 'provisional'; caller?: undefined; secret?: undefined }
  /** That of the token which its session was given. `secret` names the logs of that account. */
  | { kind: 'paired'; token: string; caller: Caller; secret: string };

export const DIRECT: Access = { kind: 'direct' };
export const PROVISIONAL: Access = { kind: 'provisional' };

/** What a session's record says of pairing. It never holds the token. */
export type PairingFields = {
  /** Set if it began with no bearer. */
  readonly pairs?: 1;
  /** The end of its time to pair. */
  readonly until?: number;
  readonly guesses?: number;
  /** The owner and tenant that it last paired as, whose subscriptions it holds. */
  readonly pairedAs?: string;
  readonly pairedScope?: string;
};

/** The access of a session with no server. A bound token lives with the server, and goes with it. */
export function accessAsleep({ pairs }: PairingFields): Access {
  return pairs ? PROVISIONAL : DIRECT;
}
