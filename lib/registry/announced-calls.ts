import { andThen, type Awaitable } from '../awaitable.js';
import type { Records, Store } from '../store/contract.js';
import type { FloodDecision } from './budget.js';
import type { Caller } from './caller.js';
import { idOf } from './identity.js';

/** Long enough for a person to answer the harness's own permission prompt. */
const TTL_MS = 5 * 60_000;
const MAX_CALLS = 50_000;

export interface AnnouncedCall {
  session?: string | undefined;
  agent?: string | undefined;
  /** The flood guard that has charged this call already, and what it decided. */
  paid?: { guard: string; decision: FloodDecision } | undefined;
}

/** MCP calls that a pre-tool hook has let through, kept until they reach the MCP router. */
export class AnnouncedCalls {
  readonly records: Records;

  constructor(
    store: Store,
    private readonly now: () => number,
  ) {
    this.records = store.records('calls', { maxEntries: MAX_CALLS });
  }

  /** Never rejects: a call that was not remembered is merely charged at the router too. */
  announce(caller: Caller, callId: string, paid: AnnouncedCall['paid']): Awaitable<void> {
    const { owner, session, agent } = caller;
    const set = { call: JSON.stringify({ session, agent, paid } satisfies AnnouncedCall) };
    const change = { replace: true, set, ttlMs: TTL_MS, session };
    return andThen(this.records.write(owner, keyOf(callId), change, this.now()), ignore, ignore);
  }

  /** Who made the call. Only the first to ask gets `paid`, so a repeated id is not free. */
  redeem({ owner }: Caller, callId: string): Awaitable<AnnouncedCall | undefined> {
    const change = { when: 'present', add: { uses: 1 }, ttlMs: TTL_MS } as const;
    return andThen(
      this.records.write(owner, keyOf(callId), change, this.now()),
      (written) => {
        if (written.outcome !== 'written') return undefined;
        const call = JSON.parse(written.fields.call as string) as AnnouncedCall;
        return written.fields.uses === 1 ? call : { ...call, paid: undefined };
      },
      ignore,
    );
  }
}

function keyOf(callId: string): string {
  return idOf(callId) ?? '';
}

function ignore(): undefined {}
