import { z } from 'zod';
import { parseOptions } from '../../options.js';
import type { Store } from '../contract.js';
import { Listeners } from '../listeners.js';
import { shareOpener, sizeOptions, type StoreSizes } from '../sizes.js';
import { MemoryCounters } from './counters.js';
import { MemoryRecords } from './records.js';

export type MemoryStoreOptions = StoreSizes;

const schema = z.strictObject(sizeOptions);

/**
 * The default store: bounded, synchronous, and private to this process.
 *
 * @example
 * const registry = createRegistry({ store: memoryStore({ maxCounters: 500_000 }) });
 */
export function memoryStore(options?: MemoryStoreOptions): Store {
  const sizes = parseOptions('memoryStore', schema, options);
  const counters = new MemoryCounters(sizes.maxCounters);
  const { shares, open } = shareOpener(sizes, (_name, limits) => new MemoryRecords(limits));
  const listeners = new Listeners();

  return {
    shared: false,
    counters,
    records: open,
    dropSession(owner, session) {
      for (const share of shares.values()) share.dropSession(owner, session);
    },
    publish: (channel, message) => listeners.deliver(channel, message),
    subscribe: (channel, listener) => ({
      ready: undefined,
      cancel: listeners.add(channel, listener),
    }),
    clear() {
      counters.clear();
      for (const share of shares.values()) share.clear();
    },
    close() {},
  };
}
