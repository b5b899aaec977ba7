import * as z from 'zod';
import { parseOptions } from '../../options.js';
import type { Store } from '../contract.js';
import { Listeners } from '../listeners.js';
import { MEMORY_SHARE_BYTES, memorySizeOptions, shareOpener, type StoreSizes } from '../sizes.js';
import { MemoryCounters } from './counters.js';
import { MemoryLogs } from './logs.js';
import { MemoryRecords } from './records.js';

export type MemoryStoreOptions = StoreSizes;

const schema = z.strictObject(memorySizeOptions);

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
    MEMORY_SHARE_BYTES,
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
