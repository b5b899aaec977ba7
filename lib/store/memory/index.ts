import * as z from 'zod';
import { parseOptions, positiveInteger } from '../../options.js';
import type { Store } from '../contract.js';
import { Listeners } from '../listeners.js';
import { logBytesOption, shareOpener, type StoreSizes } from '../sizes.js';
import { MemoryCounters } from './counters.js';
import { MemoryLogs } from './logs.js';
import { MemoryRecords } from './records.js';

export type MemoryStoreOptions = StoreSizes;

const MIB = 2 ** 20;

/** All that these allow at once fits the 256 MB heap that Node gets in a container of 512 MB. */
const schema = z.strictObject({
  maxIdempotencyBytes: positiveInteger.default(24 * MIB),
  maxTurnBytes: positiveInteger.default(8 * MIB),
  maxLogBytes: logBytesOption.default(24 * MIB),
  maxCounters: positiveInteger.min(2).default(25_000),
  maxHarnessSessions: positiveInteger.optional(),
});
/** The harness's share holds about 10,000 ordinary sessions. `maxHarnessSessions` replaces it. */
const DEFAULT_BYTES = { harness: 12 * MIB, calls: 2 * MIB, repeats: 2 * MIB };

/**
 * The default store: bounded, and private to this process.
 *
 * @example
 * const registry = createRegistry({ store: memoryStore({ maxCounters: 500_000 }) });
 */
export function memoryStore(options?: MemoryStoreOptions): Store {
  const sizes = parseOptions('memoryStore', schema, options);
  const counters = new MemoryCounters(sizes.maxCounters);
  const { shares, open } = shareOpener(
    sizes,
    (_name, limits) => new MemoryRecords(limits),
    DEFAULT_BYTES,
  );
  const logs = new MemoryLogs(sizes.maxLogBytes);
  const listeners = new Listeners();

  return {
    shared: false,
    counters,
    logs,
    records: open,
    async dropSession(owner, session, tenant) {
      for (const each of [logs, ...shares.values()]) each.dropSession(owner, session, tenant);
    },
    publish: async (channel, message) => listeners.deliver(channel, message),
    subscribe: (channel, listener) => ({
      ready: Promise.resolve(),
      cancel: listeners.add(channel, listener),
    }),
    async clear() {
      for (const each of [counters, logs, ...shares.values()]) each.clear();
    },
    async close() {},
  };
}
