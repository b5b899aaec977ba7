import type { Caller } from './caller.js';
import type { Core } from './core.js';

/** What `GET /state` and the snapshot show of one harness session. */
export interface HarnessSessionState {
  session: string;
}

export async function markGate(core: Core, caller: Caller, gateName: string): Promise<void> {
  const { owner, session } = caller;
  const now = core.now();
  const change = { set: { [`mark:${gateName}`]: now }, ttlMs: 24 * 3_600_000, session };
  await core.harnessRecords.write(owner, session ?? '', change, now);
}
