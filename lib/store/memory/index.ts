import { EventEmitter } from 'node:events';
import { z } from 'zod';
import { parseOptions, positiveInteger } from '../../options.js';
import type { ShareLimits, Store } from '../contract.js';
import { DEFAULT_MAX_COUNTERS, MemoryCounters } from './counters.js';
import { MemoryRecords } from './records.js';

export interface MemoryStoreOptions {
  /** Room for `idempotencyKey`'s stored responses. Default: 128 MiB. */
  maxIdempotencyBytes?: number;
  /** How many counters all flood guards keep between them. Default: 100,000. */
  maxCounters?: number;
  /** How many sessions `harnessGuard` keeps. Default: 50,000. */
  maxHarnessSessions?: number;
}

const schema = z.strictObject({
  maxIdempotencyBytes: positiveInteger.optional(),
  maxCounters: positiveInteger.min(2).default(DEFAULT_MAX_COUNTERS),
  maxHarnessSessions: positiveInteger.optional(),
});

/**
 * The default store: bounded, synchronous, and private to this process.
 *
 * @example
 * const registry = createRegistry({ store: memoryStore({ maxCounters: 500_000 }) });
 */
export function memoryStore(options?: MemoryStoreOptions): Store {
  const { maxIdempotencyBytes, maxCounters, maxHarnessSessions } = parseOptions(
    'memoryStore',
    schema,
    options,
  );
  const sized = new Map<string, ShareLimits>();
  if (maxIdempotencyBytes) sized.set('idempotency', { maxBytes: maxIdempotencyBytes });
  if (maxHarnessSessions) sized.set('harness', { maxEntries: maxHarnessSessions });

  const counters = new MemoryCounters(maxCounters);
  const shares = new Map<string, MemoryRecords>();
  const channels = new EventEmitter().setMaxListeners(0);

  return {
    shared: false,
    counters,
    records(name, limits) {
      const share = shares.get(name) ?? new MemoryRecords(sized.get(name) ?? limits);
      shares.set(name, share);
      return share;
    },
    dropSession(owner, session) {
      for (const share of shares.values()) share.dropSession(owner, session);
    },
    publish(channel, message) {
      channels.emit(channel, message);
    },
    subscribe(channel, listener) {
      channels.on(channel, listener);
      return { ready: undefined, cancel: () => channels.off(channel, listener) };
    },
    clear() {
      counters.clear();
      for (const share of shares.values()) share.clear();
    },
    close() {},
  };
}
