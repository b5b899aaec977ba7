import type { IncomingMessage } from 'node:http';
import { wholeSeconds } from '../http/respond.js';
import type { Verdict } from '../registry/budget.js';
import { budgetOwnerOf, type Caller } from '../registry/caller.js';
import type { Receipt } from '../registry/core.js';
import type { Charge, Tally } from '../store/contract.js';
import type { FloodSettings } from './options.js';

/** A budget has no use for the owner, which takes a hash to work out. */
export type ChargedCaller = Omit<Caller, 'owner'>;

export interface Reading extends Verdict {
  receipt: Receipt;
  at: number;
}

/** The flood policy: charges a call to its agent and its ceiling, and judges the result. */
export class Meter {
  readonly #ceiling: Charge['ceiling'];

  constructor(private readonly settings: FloodSettings) {
    const { id, principalLimit } = settings;
    this.#ceiling = principalLimit === false ? undefined : { key: `c${id}`, limit: principalLimit };
  }

  /** `key` names the counter in place of the caller's session and agent. */
  async charge(caller: ChargedCaller, key?: string, req?: IncomingMessage): Promise<Reading> {
    const { core, id, blockAfter, windowMs } = this.settings;
    const charge: Charge = {
      owner: budgetOwnerOf(caller),
      session: key === undefined ? caller.session : undefined,
      // No guard's name holds a tab, so none can pass for another's name and agent.
      key: key === undefined ? `a${id}\t${caller.agent ?? ''}` : `k${id}\t${key}`,
      limit: blockAfter,
      windowMs,
      ceiling: this.#ceiling,
    };
    const now = core.now();
    return this.judge(await core.charge(charge, now), now, caller, req);
  }

  judge(receipt: Receipt, now: number, caller: ChargedCaller, req?: IncomingMessage): Reading {
    const { core, name, dryRun, windowMs, softCapAfter, blockAfter } = this.settings;
    const { tally } = receipt;
    const { count, resetAt, overCeiling } = tally;
    const overLimit = count > blockAfter;
    const reopensAt = Math.max(overLimit ? resetAt : now, overCeiling ? tally.ceilingResetAt : now);
    const decision = {
      count,
      windowStart: resetAt - windowMs,
      softCapped: count > softCapAfter,
      blocked: overLimit || overCeiling,
      retryAfterMs: reopensAt - now,
    };
    const reading: Reading = { decision, receipt, at: now, refusal: undefined, nudge: undefined };
    if (!decision.blocked && !decision.softCapped) return reading;

    const action = decision.blocked ? 'refuse' : 'soft-cap';
    const code = decision.blocked ? refusalCode(tally) : 'soft_capped';
    core.decisions.report({ part: 'flood', action, code, guard: name, count, dryRun }, caller, req);
    if (dryRun) return reading;
    if (decision.blocked) reading.refusal = this.#refusal(tally, decision.retryAfterMs);
    else if (count === softCapAfter + 1) reading.nudge = this.#nudge(count, resetAt - now);
    return reading;
  }

  #refusal({ overCeiling, count }: Tally, retryAfterMs: number): string {
    const { windowMs, blockAfter, principalLimit } = this.settings;
    const window = `${windowMs / 1000} s`;
    const excess = overCeiling
      ? `your agents together have used all ${principalLimit} calls allowed in ${window} (principalLimit)`
      : `this agent has made ${count} calls, and ${blockAfter} are allowed in ${window} (blockAfter)`;
    return `Too many calls: ${excess}. Retry in ${wholeSeconds(retryAfterMs)} s, and work with the results that you have until then.`;
  }

  #nudge(count: number, remainingMs: number): string {
    const { blockAfter, windowMs } = this.settings;
    return `You have made ${count} of the ${blockAfter} calls allowed in ${windowMs / 1000} s. The count resets in ${wholeSeconds(remainingMs)} s. Make fewer, broader calls, or you will be blocked.`;
  }
}

export function refusalCode({ overCeiling }: Tally) {
  return overCeiling ? 'principal_limit_reached' : 'agent_limit_reached';
}
