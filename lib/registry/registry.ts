import * as z from 'zod';
import type { Caller, CallerLike } from './caller.js';
import type { Core, Snapshot } from './core.js';
import type { DecisionListener } from './decisions.js';

export interface Registry {
  /** Who is calling, as all the parts see it. */
  callerOf(source: CallerLike): Caller;
  /** Opens a harness gate. With no session, opens it for all the owner's, for the gate's `windowMs`. */
  mark(caller: CallerLike, gateName: string): Promise<void>;
  /** Stops a session's turn, and drops its keys, gates, agent counters and MCP sessions. */
  endSession(caller: CallerLike): Promise<void>;
  /** Drops all that belongs to the caller's owner, on every instance, except its budgets. */
  forget(caller: CallerLike): Promise<void>;
  /** Hears each decision that a part makes, such as a replay, a refusal or an eviction. */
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

/** `create-registry.ts` sets this, since making a registry takes a part, which is not ours to import. */
let defaultRegistry: Registry;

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
