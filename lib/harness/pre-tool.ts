import type { Request } from 'express';
import { andThen, type Awaitable, isPending } from '../awaitable.js';
import type { Verdict } from '../registry/budget.js';
import { ownerMarkOf, readOwnerMarks } from '../registry/gate-marks.js';
import {
  changeGates,
  type GateChanges,
  gateStateOf,
  type SessionCaller,
  writeSession,
} from '../registry/harness-sessions.js';
import { idOf } from '../registry/identity.js';
import type { Fields } from '../store/contract.js';
import { attempt } from './attempt.js';
import type { Call } from './call.js';
import type { Decision, Dialect, HookEvent } from './dialects/dialect.js';
import { gateDenial } from './gates/denial.js';
import { type Effect, effectOn } from './gates/effect.js';
import { abandon, begin, close, fieldOf, openingOf } from './gates/transitions.js';
import type { HarnessSettings } from './options.js';
import { runRules } from './rules.js';
import { callOf, foldersOf, recordEvent, runKeyOf, type SessionFields } from './session.js';
import { isEssential } from './tools.js';

const ALLOW: Decision = { action: 'allow' };
const STORE_DOWN: Decision = {
  action: 'deny',
  code: 'store_unavailable',
  reason: "The server's store is unavailable, so this call's gates cannot be checked. Retry soon.",
};

/** The judgement of one pre-tool event: the budget, then the gates, then the rules. */
export class PreToolCheck {
  #call!: Call;
  #effects: Effect[] = [];
  #charge: Verdict | undefined;
  #marks: Fields | undefined;
  /** Undefined once the store has failed. Nothing more is then asked of it. */
  #fields: SessionFields | undefined;

  constructor(
    private readonly settings: HarnessSettings,
    private readonly dialect: Dialect,
    private readonly event: HookEvent & { phase: 'pre' },
    private readonly caller: SessionCaller,
    private readonly req: Request,
  ) {}

  /** What the harness is to be told. */
  run(): Awaitable<Decision> {
    const { core, flood } = this.settings;
    // Side by side, so that a slow store costs one time-out.
    const recorded = attempt(() => recordEvent(core, this.caller, this.event), ignore);
    return andThen(flood?.charge(this.caller, this.req), (charge) =>
      andThen(recorded, (fields) => {
        this.#charge = charge;
        this.#fields = fields;
        const decided = andThen(this.#findEffects(), () => this.#decide());
        return andThen(decided, (decision) => this.#conclude(decision));
      }),
    );
  }

  #findEffects(): Awaitable<void> {
    const { core, gates } = this.settings;
    const call = (this.#call = callOf(this.event, this.caller, this.#fields));
    const folders = foldersOf(call, this.#fields);
    for (const gate of gates) {
      const effect = effectOn(gate, call, folders);
      if (!effect) continue;
      this.#effects.push(isEssential(this.event.tool) ? { ...effect, blocked: 'never' } : effect);
    }
    if (!this.#effects.some(isGated)) return undefined;
    return this.#useStore(() =>
      andThen(readOwnerMarks(core, this.caller.owner), (marks) => void (this.#marks = marks)),
    );
  }

  #decide(): Awaitable<Decision> {
    const refusal = isEssential(this.event.tool) ? undefined : this.#charge?.refusal;
    const denial: Decision | undefined = refusal
      ? { action: 'deny', code: 'flood_blocked', reason: refusal }
      : this.#gateDenial(this.#fields);
    if (denial) return this.settings.dryRun ? this.#commit(denial, false) : denial;

    const ruled = this.#runRules();
    const waited = isPending(ruled);
    return andThen(ruled, (given = ALLOW) => {
      const decision = given.action === 'ask' && !this.dialect.asks ? unasked(given) : given;
      const stopped = decision.action === 'deny' && !this.settings.dryRun;
      return stopped ? decision : this.#commit(decision, waited);
    });
  }

  #gateDenial(fields: SessionFields | undefined): Decision | undefined {
    // A close that cannot be stored would leave its gate open when the store is back.
    if (!fields) return this.#effects.some(isGated) ? STORE_DOWN : undefined;
    const { core, windowMs, unknownSession } = this.settings;
    if (unknownSession === 'allow' && !fields.announced) return undefined;

    for (const effect of this.#effects) {
      const { gate, blocked } = effect;
      if (blocked === 'never') continue;
      const state = gateStateOf(fields, fieldOf(gate, this.caller.agent));
      const mark = ownerMarkOf(this.#marks, gate.name);
      const open = blocked === 'while-shut' && openingOf(gate, state, mark, windowMs, core.now());
      if (!open) return gateDenial(effect, state.miss);
    }
    return undefined;
  }

  #runRules(): Awaitable<Decision | undefined> {
    const { core, rules, ruleTimeoutMs } = this.settings;
    if (rules.length === 0) return undefined;
    const { req } = this;
    return runRules(rules, this.#call, {
      timeoutMs: ruleTimeoutMs,
      onError: (error) => core.warn('rule_failed', `A rule failed: ${String(error)}`, req),
      onHangUp(listener) {
        req.res?.once('close', listener);
        return () => req.res?.off('close', listener);
      },
    });
  }

  /**
   * Stores what a call that may now run closes and begins. The gates are judged again in the same
   * atomic step, since another call may have closed one meanwhile.
   */
  #commit(decision: Decision, waited: boolean): Awaitable<Decision> {
    const { core, dryRun } = this.settings;
    const seen = this.#fields;
    if (!seen) return decision;
    const recheck = waited && this.#effects.some(isGated);
    if (!recheck && this.#changes(seen).size === 0) return decision;

    let denial: Decision | undefined;
    const stored = this.#useStore(() =>
      changeGates(core, this.caller, seen, (fields) => {
        denial = this.#gateDenial(fields);
        return denial && !dryRun ? new Map() : this.#changes(fields);
      }),
    );
    return andThen(stored, () => {
      if (decision.action === 'deny') return decision;
      return (this.#fields ? denial : this.#gateDenial(undefined)) ?? decision;
    });
  }

  #changes(fields: Fields): GateChanges {
    const { event, dialect, caller } = this;
    const changes: GateChanges = new Map();
    const key = () => runKeyOf(event, this.#call, dialect);
    if (dialect.pairsBy === 'tool' && event.callId === undefined) {
      for (const gate of this.settings.gates) {
        const field = fieldOf(gate, caller.agent);
        const state = gateStateOf(fields, field);
        if (state.runs?.length) changes.set(field, abandon(state, key()));
      }
    }
    for (const { gate, closes, opens } of this.#effects) {
      if (!closes && !opens) continue;
      const field = fieldOf(gate, caller.agent);
      let state = changes.get(field) ?? gateStateOf(fields, field);
      if (closes) state = close(state, ownerMarkOf(this.#marks, gate.name));
      changes.set(field, opens ? begin(state, { ...opens, key: key() }) : state);
    }
    return changes;
  }

  #conclude(decision: Decision): Awaitable<Decision> {
    const { core, dryRun } = this.settings;
    const { action } = decision;
    const { code, gate } = action === 'allow' ? { code: 'allowed', gate: undefined } : decision;
    const { harness } = this.#call;
    const tool = idOf(this.#call.tool);
    core.decisions.report(
      { part: 'harness', action, code, harness, tool, gate, dryRun },
      this.caller,
      this.req,
    );

    const nudge = this.#charge?.nudge;
    const answer = withNudge(dryRun ? ALLOW : decision, nudge);
    const set: Record<string, string> = {};
    if (action === 'deny') set.lastBlock = JSON.stringify({ at: core.now(), tool, code, gate });
    if (nudge && answer.action === 'allow' && this.dialect.nudgeAfterTool) set.nudge = nudge;
    const add = action === 'deny' ? { blockCount: 1 } : undefined;
    const noted =
      add || set.nudge ? this.#useStore(() => writeSession(core, this.caller, { set, add })) : null;
    return andThen(noted, () =>
      answer.action === 'deny' ? answer : andThen(this.#announce(), () => answer),
    );
  }

  /** Awaited, since the call may reach the MCP router as soon as the harness has its answer. */
  #announce(): Awaitable<void> {
    const { core, flood } = this.settings;
    const { tool, callId } = this.event;
    if (tool.kind !== 'mcp' || callId === undefined || !this.#fields) return undefined;
    const decision = this.#charge?.decision;
    const paid = flood && decision && !decision.blocked ? { guard: flood.id, decision } : undefined;
    return core.announcedCalls.announce(this.caller, callId, paid);
  }

  #useStore(work: () => Awaitable<unknown>): Awaitable<void> {
    if (!this.#fields) return undefined;
    return attempt(
      () => andThen(work(), ignore),
      (error) => {
        if ((error as { code?: unknown } | null)?.code !== 'store_unavailable') throw error;
        this.#fields = undefined;
      },
    );
  }
}

function isGated({ blocked, closes }: Effect): boolean {
  return blocked !== 'never' || closes;
}

function unasked({ reason }: { reason: string }): Decision {
  const hint = "It needs a person's approval, which this harness cannot ask for. Tell the user.";
  return { action: 'deny', code: 'ask_unsupported', reason, hint };
}

/** A window has one nudge, so a denial carries it too. */
function withNudge(decision: Decision, nudge: string | undefined): Decision {
  if (nudge === undefined) return decision;
  if (decision.action === 'allow') return { action: 'allow', nudge };
  return { ...decision, hint: decision.hint ? `${decision.hint} ${nudge}` : nudge };
}

function ignore(): undefined {}
