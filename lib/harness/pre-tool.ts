import type { Request } from 'express';
import { andThen, type Awaitable, isPending } from '../awaitable.js';
import type { Verdict } from '../registry/budget.js';
import { readOwnerMarks } from '../registry/gate-marks.js';
import { changeGates, type SessionCaller, writeSession } from '../registry/harness-sessions.js';
import { idOf } from '../registry/identity.js';
import { StoreUnavailableError } from '../store/contract.js';
import { attempt } from './attempt.js';
import { Call } from './call.js';
import { ALLOW, type Decision, withNudge } from './decision.js';
import type { Dialect, HookEvent } from './dialects/dialect.js';
import { GateCheck } from './gates/gate-check.js';
import type { HarnessSettings } from './options.js';
import { runRules } from './rules.js';
import { recordEvent, type SessionFields } from './session-record.js';
import { isEssential } from './tools.js';

/** The judgement of one pre-tool event: the budget, then the gates, then the rules. */
export class PreToolCheck {
  #call!: Call;
  #gates!: GateCheck;
  #charge: Verdict | undefined;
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
    const { settings, dialect, event, caller } = this;
    // Side by side, so that a slow store costs one time-out.
    const recorded = attempt(() => recordEvent(settings.core, caller, event), ignore);
    return andThen(settings.flood?.charge(caller, this.req), (charge) =>
      andThen(recorded, (fields) => {
        this.#charge = charge;
        this.#fields = fields;
        this.#call = new Call(event, caller, fields);
        this.#gates = new GateCheck(settings, dialect, event, this.#call, fields);
        const decided = andThen(this.#readMarks(), () => this.#decide());
        return andThen(decided, (decision) => this.#conclude(decision));
      }),
    );
  }

  #readMarks(): Awaitable<void> {
    if (!this.#gates.needsState) return undefined;
    return this.#useStore(() => {
      const read = readOwnerMarks(this.settings.core, this.caller.owner);
      return andThen(read, (marks) => (this.#gates.marks = marks));
    });
  }

  #decide(): Awaitable<Decision> {
    const refusal = isEssential(this.event.tool) ? undefined : this.#charge?.refusal;
    const denial: Decision | undefined = refusal
      ? { action: 'deny', code: 'flood_blocked', reason: refusal }
      : this.#gates.denial(this.#fields);
    if (denial) return this.settings.dryRun ? this.#commit(denial, false) : denial;

    const ruled = this.#runRules();
    const waited = isPending(ruled);
    return andThen(ruled, (given = ALLOW) => {
      const decision = given.action === 'ask' && !this.dialect.asks ? unasked(given) : given;
      const stopped = decision.action === 'deny' && !this.settings.dryRun;
      if (stopped) return decision;
      // A close has to spend a mark that was made while the rules ran.
      return andThen(waited ? this.#readMarks() : undefined, () => this.#commit(decision, waited));
    });
  }

  #runRules(): Awaitable<Decision | undefined> {
    const { core, rules, ruleTimeoutMs } = this.settings;
    if (rules.length === 0) return undefined;
    const { req } = this;
    return runRules(rules, this.#call, {
      timeoutMs: ruleTimeoutMs,
      onError: (error) => core.warnings.warn('rule_failed', `A rule failed: ${String(error)}`, req),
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
    const gates = this.#gates;
    let denial: Decision | undefined;
    const stored = this.#useStore((seen) => {
      if (!(waited && gates.needsState) && gates.changes(seen).size === 0) return undefined;
      return changeGates(core, this.caller, seen, (fields) => {
        denial = gates.denial(fields);
        return denial && !dryRun ? new Map() : gates.changes(fields);
      });
    });
    return andThen(stored, () => {
      if (decision.action === 'deny') return decision;
      return (this.#fields ? denial : gates.denial(undefined)) ?? decision;
    });
  }

  #conclude(decision: Decision): Awaitable<Decision> {
    const { core, dryRun } = this.settings;
    const { action } = decision;
    const { code, gate } =
      action === 'allow' ? { code: 'allowed' as const, gate: undefined } : decision;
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

  #useStore(work: (seen: SessionFields) => Awaitable<unknown>): Awaitable<void> {
    const seen = this.#fields;
    if (!seen) return undefined;
    return attempt(
      () => andThen(work(seen), ignore),
      (error) => {
        if (!(error instanceof StoreUnavailableError)) throw error;
        this.#fields = undefined;
      },
    );
  }
}

function unasked({ reason }: { reason: string }): Decision {
  const hint = "It needs a person's approval, which this harness cannot ask for. Tell the user.";
  return { action: 'deny', code: 'ask_unsupported', reason, hint };
}

function ignore(): undefined {}
