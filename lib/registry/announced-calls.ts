import type { Change, Records, Store, Written } from '../store/contract.js';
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
  readonly #records: Records;

  constructor(
    store: Store,
    private readonly now: () => number,
  ) {
    this.#records = store.records('calls', { maxEntries: MAX_CALLS });
  }

  /** Never rejects: a call that was not remembered is merely charged at the router too. */
  async announce(caller: Caller, callId: string, paid: AnnouncedCall['paid']): Promise<void> {
    const { owner, tenant, session, agent } = caller;
    const set = { call: JSON.stringify({ session, agent, paid } satisfies AnnouncedCall) };
    await this.#write(owner, callId, { replace: true, set, ttlMs: TTL_MS, session, tenant });
  }

  /** Who made the call. Only the first to ask gets `paid`, so a repeated id is not free. */
  async redeem({ owner }: Caller, callId: string): Promise<AnnouncedCall | undefined> {
    const change = { when: 'present', add: { uses: 1 }, ttlMs: TTL_MS } as const;
    const written = await this.#write(owner, callId, change);
    if (written?.outcome !== 'written') return undefined;
    const call = JSON.parse(written.fields.call as string) as AnnouncedCall;
    return written.fields.uses === 1 ? call : { ...call, paid: undefined };
  }

  #write(owner: string, callId: string, change: Change): Promise<Written | undefined> {
    const key = idOf(callId) ?? '';
    return this.#records.write(owner, key, change, this.now()).catch(() => undefined);
  }
}
