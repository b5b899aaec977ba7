import * as z from 'zod';
import type { Caller, CallerLike } from './caller.js';
import type { Core, Snapshot } from './core.js';
import type { DecisionListener } from './decisions.js';

export interface Registry {
  /** Who is calling, as all four parts see it. */
  callerOf(source: CallerLike): Caller;
  /** Opens a harness gate. With no session, opens it for all the owner's sessions for a while. */
  mark(caller: CallerLike, gateName: string): Promise<void>;
  /** Drops a session's keys, gates, agent counters and MCP sessions; never the caller's budget. */
  endSession(caller: CallerLike): Promise<void>;
  /** Drops all that belongs to the caller's owner, on every instance, but for its budgets. */
  forget(caller: CallerLike): Promise<void>;
  /** Hears each replay, soft cap, refusal, allow, deny, eviction and rebuild. */
  on(event: 'decision', listener: DecisionListener): Registry;
  off(event: 'decision', listener: DecisionListener): Registry;
  /** Counts and bytes for each part. It visits every entry, so keep it off the request path. */
  snapshot(): Promise<Snapshot>;
  /** Empties everything. */
  reset(): Promise<void>;
  /**
   * Refuses new work, and waits for running work to end and be saved. What is left after
   * `timeoutMs`, by default 25 s, is stopped. Safe to call twice.
   */
  close(options?: { timeoutMs?: number }): Promise<void>;
}

export const cores = new WeakMap<Registry, Core>();

/** The registry of every part that is given none. It is made above this folder, as it needs parts. */
export let defaultRegistry: Registry;

export function setDefaultRegistry(registry: Registry): void {
  defaultRegistry = registry;
}

/** Each part's `registry` option. Parsing it yields the registry's core. */
export const registryOption = z
  .custom<Registry>(
    (value) => cores.has(value as Registry),
    'expected the result of createRegistry()',
  )
  .optional()
  .transform((registry) => cores.get(registry ?? defaultRegistry)!);
