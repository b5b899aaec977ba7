import type { Change, Fields } from '../../store/contract.js';

const SUBSCRIPTION = 'uri:';

/** All that it takes to rebuild a session, as it is stored. It never holds a token. */
export type SessionFields = Fields & {
  readonly mount: string;
  /** The parameters of `initialize`, as JSON. */
  readonly hello: string;
  readonly version?: string;
  /** The app's own session that it was opened under, which `endSession` finds it by. */
  readonly session?: string;
  readonly level?: string;
  /** Set if the handshake came from the cache, until a server is first built. */
  readonly unbuilt?: 1;
  /** Set if it began with no bearer. */
  readonly pairs?: 1;
  /** The end of its time to pair. */
  readonly until?: number;
  readonly guesses?: number;
  /** The owner that it last paired as, whose subscriptions it holds. */
  readonly pairedAs?: string;
  /** Counts the stored edits, so that an instance can tell newer fields from older. */
  readonly revision?: number;
};

export type Edit = Pick<Change, 'set' | 'remove' | 'add'>;

export function subscriptionField(uri: string): string {
  return SUBSCRIPTION + uri;
}

export function subscriptionsOf(fields: Fields): string[] {
  const names = Object.keys(fields).filter((name) => name.startsWith(SUBSCRIPTION));
  return names.map((name) => name.slice(SUBSCRIPTION.length));
}

/** One account's subscriptions never pass to the next that the session pairs with. */
export function pairingEdit(fields: SessionFields, owner: string): Edit {
  const remove = fields.pairedAs === owner ? [] : subscriptionsOf(fields).map(subscriptionField);
  return { set: { pairedAs: owner }, remove };
}
