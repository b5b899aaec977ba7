import { positiveInteger } from '../options.js';
import type { ShareLimits } from './contract.js';

export interface StoreSizes {
  /** Room for `idempotencyKey`'s stored responses. Default: 24 MiB, or 128 MiB on Redis. */
  maxIdempotencyBytes?: number;
  /** Room for turns, with their answers of up to 64 KiB. Default: 8 MiB, or 64 on Redis. */
  maxTurnBytes?: number;
  /** Room for streamed answers, shared `eventStream`s and MCP's. Default: 24 MiB, or 128 on Redis. */
  maxLogBytes?: number;
  /** How many counters all flood guards keep between them. Default: 25,000, or 100,000 on Redis. */
  maxCounters?: number;
  /** How many sessions `harnessGuard` keeps. Default: 50,000, within 12 MiB if in memory. */
  maxHarnessSessions?: number;
}

/** The most weight that may be kept from eviction, for each owner and for all together. */
export interface PinLimits {
  each: number;
  all: number;
}

const MIB = 2 ** 20;
export const REMOTE_MAX_COUNTERS = 100_000;

/** With less, not even an empty log would fit. */
const logBytes = positiveInteger.min(1024);
const counters = positiveInteger.min(2);

/** Where there is no default, a share has the size that its part asks for. */
export const remoteSizeOptions = {
  maxIdempotencyBytes: positiveInteger.optional(),
  maxTurnBytes: positiveInteger.optional(),
  maxLogBytes: logBytes.default(128 * MIB),
  maxCounters: counters.default(REMOTE_MAX_COUNTERS),
  maxHarnessSessions: positiveInteger.optional(),
};

/** All that these allow at once fits the 256 MB heap that Node gets in a container of 512 MB. */
export const memorySizeOptions = {
  maxIdempotencyBytes: positiveInteger.default(24 * MIB),
  maxTurnBytes: positiveInteger.default(8 * MIB),
  maxLogBytes: logBytes.default(24 * MIB),
  maxCounters: counters.default(25_000),
  maxHarnessSessions: positiveInteger.optional(),
};
/** The harness's share holds about 10,000 ordinary sessions. `maxHarnessSessions` replaces it. */
export const MEMORY_SHARE_BYTES = { harness: 12 * MIB, calls: 2 * MIB, repeats: 2 * MIB };

/** A share of few entries still has room for the largest of them. */
const MIN_SCALED_BYTES = 4 * MIB;

/**
 * Opens each share once. Its size is the first of these that is given: the user's option, this
 * store's `defaultBytes`, and what the share's part asks for, which suits a remote store.
 */
export function shareOpener<Share>(
  { maxIdempotencyBytes, maxTurnBytes, maxHarnessSessions }: StoreSizes,
  create: (name: string, limits: ShareLimits) => Share,
  defaultBytes: Readonly<Record<string, number>> = {},
) {
  const bytesByName = new Map(
    Object.entries({ ...defaultBytes, idempotency: maxIdempotencyBytes, turns: maxTurnBytes }),
  );
  function resize(name: string, limits: ShareLimits): ShareLimits {
    if (name === 'harness' && maxHarnessSessions) return withEntries(limits, maxHarnessSessions);
    const maxBytes = bytesByName.get(name);
    return maxBytes ? { ...limits, maxBytes } : limits;
  }

  const shares = new Map<string, Share>();
  const open = (name: string, limits: ShareLimits): Share => {
    const share = shares.get(name) ?? create(name, resize(name, limits));
    shares.set(name, share);
    return share;
  };
  return { shares, open };
}

/** The limits for another number of entries, each with as many bytes as before. */
function withEntries(limits: ShareLimits, maxEntries: number): ShareLimits {
  if (!limits.maxBytes || !limits.maxEntries) return { ...limits, maxEntries };
  const scaled = (limits.maxBytes / limits.maxEntries) * maxEntries;
  return { ...limits, maxEntries, maxBytes: Math.max(scaled, MIN_SCALED_BYTES) };
}

/**
 * A store that is full of finished answers is the usual state, and there any long stream makes its
 * owner the heaviest. So logs that are in use are pinned, while they take no more than this.
 */
export function pinLimitsOf(maxLogBytes: number): PinLimits {
  return { each: maxLogBytes / 3, all: maxLogBytes / 2 };
}

/** One limit, and a record's weight against it, that together keep a share within both of its own. */
export function scaleOf({ maxEntries, maxBytes }: ShareLimits) {
  if (maxBytes === undefined) return { limit: maxEntries!, weigh: () => 1 };
  if (maxEntries === undefined) return { limit: maxBytes, weigh: (bytes: number) => bytes };
  const least = Math.max(1, Math.floor(maxBytes / maxEntries));
  return { limit: least * maxEntries, weigh: (bytes: number) => Math.max(bytes, least) };
}
