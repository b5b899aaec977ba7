import type { IncomingMessage } from 'node:http';
import { andThen, type Awaitable } from '../awaitable.js';
import { wholeSeconds } from '../http/problem.js';
import type { Verdict } from '../registry/budget.js';
import { type Caller, holderOf } from '../registry/caller.js';
import { type Charger, chargerOf } from '../registry/charger.js';
import type { Charge, Tally } from '../store/contract.js';
import type { FloodSettings } from './options.js';

/** A budget has no use for the owner, which takes a hash to work out. */
export type Spender = Omit<Caller, 'owner'>;

export interface Reading extends Verdict {
  tally: Tally;
  at: number;
}

/** The flood policy: charges a call to its agent and its ceiling, and judges the result. */
export class Meter {
  readonly #settings: FloodSettings;
  readonly #agentPrefix: string;
  readonly #keyPrefix: string;
  readonly #ceiling: Charge['ceiling'];
  readonly #charge: Charger;

  constructor(settings: FloodSettings) {
    const { id, principalLimit } = settings;
    this.#settings = settings;
    this.#charge = chargerOf(settings.core);
    // No guard's name holds a tab, so none can pass for another's name and agent.
    this.#agentPrefix = `a${id}\t`;
    this.#keyPrefix = `k${id}\t`;
    this.#ceiling = principalLimit === false ? undefined : { key: `c${id}`, limit: principalLimit };
  }

  /** `key` names the counter in place of the spender's session and agent. */
  charge(spender: Spender, key: string | undefined, req?: IncomingMessage): Awaitable<Reading> {
    const { core, blockAfter, windowMs } = this.#settings;
    const charge: Charge = {
      holder: holderOf(spender),
      session: key === undefined ? spender.session : undefined,
      key: key === undefined ? this.#agentPrefix + (spender.agent ?? '') : this.#keyPrefix + key,
      limit: blockAfter,
      windowMs,
      ceiling: this.#ceiling,
    };
    const now = core.now();
    return andThen(this.#charge(charge, now), (tally) => this.#judge(tally, now, spender, req));
  }

  #judge(tally: Tally, now: number, spender: Spender, req?: IncomingMessage): Reading {
    const { core, name, dryRun, windowMs, softCapAfter, blockAfter } = this.#settings;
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
    const reading: Reading = { decision, tally, at: now, refusal: undefined, nudge: undefined };
    if (!decision.blocked && !decision.softCapped) return reading;

    const action = decision.blocked ? 'refuse' : 'soft-cap';
    const code = decision.blocked ? refusalCode(tally) : 'soft_capped';
    core.decisions.report(
      { part: 'flood', action, code, guard: name, count, dryRun },
      spender,
      req,
    );
    if (dryRun) return reading;
    if (decision.blocked) reading.refusal = this.#refusal(tally, decision.retryAfterMs);
    else if (count === softCapAfter + 1) reading.nudge = this.#nudge(count, resetAt - now);
    return reading;
  }

  #refusal({ overCeiling, count }: Tally, retryAfterMs: number): string {
    const { windowMs, blockAfter, principalLimit } = this.#settings;
    const window = `${windowMs / 1000} s`;
    const excess = overCeiling
      ? `your agents together have used all ${principalLimit} calls allowed in ${window} (principalLimit)`
      : `this agent has made ${count} calls, and ${blockAfter} are allowed in ${window} (blockAfter)`;
    return `Too many calls: ${excess}. Retry in ${wholeSeconds(retryAfterMs)} s, and work with the results that you have until then.`;
  }

  #nudge(count: number, remainingMs: number): string {
    const { blockAfter, windowMs } = this.#settings;
    return `You have made ${count} of the ${blockAfter} calls allowed in ${windowMs / 1000} s. The count resets in ${wholeSeconds(remainingMs)} s. Make fewer, broader calls, or you will be blocked.`;
  }
}

export function refusalCode({ overCeiling }: Tally): string {
  return overCeiling ? 'principal_limit_reached' : 'agent_limit_reached';
}
