import { positiveInteger } from '../options.js';
import type { ShareLimits } from './contract.js';
import { DEFAULT_MAX_COUNTERS } from './memory/counters.js';

export interface StoreSizes {
  /** Room for `idempotencyKey`'s stored responses. Default: 128 MiB. */
  maxIdempotencyBytes?: number;
  /** Room for `turnGuard`'s turns, and their answers of up to 64 KiB. Default: 64 MiB. */
  maxTurnBytes?: number;
  /** Room for all streams: streamed answers, shared `eventStream`s and MCP's. Default: 128 MiB. */
  maxLogBytes?: number;
  /** How many counters all flood guards keep between them. Default: 100,000. */
  maxCounters?: number;
  /** How many sessions `harnessGuard` keeps. Default: 50,000. */
  maxHarnessSessions?: number;
}

export const sizeOptions = {
  maxIdempotencyBytes: positiveInteger.optional(),
  maxTurnBytes: positiveInteger.optional(),
  maxLogBytes: positiveInteger.default(128 * 2 ** 20),
  maxCounters: positiveInteger.min(2).default(DEFAULT_MAX_COUNTERS),
  maxHarnessSessions: positiveInteger.optional(),
};

/** Opens each share once, at the size that the user chose for it or else at its part's own. */
export function shareOpener<Share>(
  { maxIdempotencyBytes, maxTurnBytes, maxHarnessSessions }: StoreSizes,
  create: (name: string, limits: ShareLimits) => Share,
) {
  const chosen = new Map<string, ShareLimits>();
  if (maxIdempotencyBytes) chosen.set('idempotency', { maxBytes: maxIdempotencyBytes });
  if (maxTurnBytes) chosen.set('turns', { maxBytes: maxTurnBytes });
  if (maxHarnessSessions) chosen.set('harness', { maxEntries: maxHarnessSessions });

  const shares = new Map<string, Share>();
  const open = (name: string, limits: ShareLimits): Share => {
    const share = shares.get(name) ?? create(name, chosen.get(name) ?? limits);
    shares.set(name, share);
    return share;
  };
  return { shares, open };
}

/** One limit, and a record's weight against it, that together keep a share within both of its own. */
export function scaleOf({ maxEntries, maxBytes }: ShareLimits) {
  if (maxBytes === undefined) return { limit: maxEntries!, weigh: () => 1 };
  if (maxEntries === undefined) return { limit: maxBytes, weigh: (bytes: number) => bytes };
  const least = Math.max(1, Math.floor(maxBytes / maxEntries));
  return { limit: least * maxEntries, weigh: (bytes: number) => Math.max(bytes, least) };
}
