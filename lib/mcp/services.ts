import type { AllocationLimiter } from './access/allocation-limiter.js';
import type { AnswerCache } from './answer-cache.js';
import type { McpSettings } from './options.js';
import type { Relay } from './relay.js';
import type { Lease } from './server/lease.js';
import type { SessionTable } from './session/table.js';

/** What one router's request handlers share. */
export interface Services {
  settings: McpSettings;
  table: SessionTable;
  relay: Relay;
  limitAllocation: AllocationLimiter;
  /** Only with `reusable`. */
  cache: AnswerCache | undefined;
  /** Every server that has yet to finish closing. */
  leases: Set<Lease>;
  /** The registry has closed. A request that was waiting on the store must allocate nothing. */
  closed: boolean;
  /** A server has said that one of its lists changed. */
  listChanged(this: void): void;
}
