import type { Counters, Records, Store } from '../../contract.js';
import type { RedisCounters } from '../counters.js';
import type { Link } from '../link.js';
import { FormerKeys } from './keys.js';
import { Migration } from './migration.js';

/** These shares have kept their names, and their records' keys. */
const UNCHANGED_SHARES = new Set(['harness', 'calls']);

/**
 * Makes a store of format 2 answer for what release 0.1.0 left in format 1. Each record or counter
 * is copied just before it is first used. Once the last such key has expired, no command is spent on it.
 */
export function withFormat1(
  store: Store & { counters: RedisCounters },
  link: Link,
  prefix: string,
): Store {
  const keys = new FormerKeys(link, prefix);
  const migration = new Migration(store.counters, keys);

  /** Does `first` ahead of the operation, for as long as there is anything to bring over. */
  function withMigration<Result>(first: () => Promise<unknown>, operation: () => Promise<Result>) {
    return migration.done ? operation() : migration.run(first).then(operation);
  }

  const { counters } = store;
  const upgradedCounters: Counters = {
    charge: (charge, now) =>
      withMigration(
        () => migration.adoptCounters(charge, now),
        () => counters.charge(charge, now),
      ),
    dropSession: (owner, session) =>
      withMigration(
        () => keys.dropCounters(owner, session),
        () => counters.dropSession(owner, session),
      ),
    drop: (owner, matches) =>
      withMigration(
        () => migration.dropCounters(owner, matches),
        () => counters.drop(owner, matches),
      ),
    refund: (...args) => counters.refund(...args),
    usage: (now) => counters.usage(now),
  };

  function upgraded(share: string, records: Records): Records {
    const one = (owner: string, key: string) => () =>
      migration.adoptRecord(share, { records, owner, key });
    const all = (owner?: string) => () => migration.adoptShare(share, records, owner);
    return {
      read: (owner, key, ...rest) =>
        withMigration(one(owner, key), () => records.read(owner, key, ...rest)),
      write: (owner, key, ...rest) =>
        withMigration(one(owner, key), () => records.write(owner, key, ...rest)),
      delete: (owner, key, ...rest) =>
        withMigration(one(owner, key), () => records.delete(owner, key, ...rest)),
      list: (owner, ...rest) => withMigration(all(owner), () => records.list(owner, ...rest)),
      usage: (now) => withMigration(all(), () => records.usage(now)),
    };
  }

  return {
    ...store,
    counters: upgradedCounters,
    records(share, limits) {
      const records = store.records(share, limits);
      return UNCHANGED_SHARES.has(share) ? upgraded(share, records) : records;
    },
    dropSession: (owner, session, tenant) =>
      withMigration(
        () => migration.dropSession(owner, session),
        () => store.dropSession(owner, session, tenant),
      ),
    clear: () =>
      withMigration(
        () => keys.clear(),
        () => store.clear(),
      ),
    get upgrade() {
      return migration.done ? undefined : migration;
    },
  };
}
