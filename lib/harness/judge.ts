import { hash } from 'node:crypto';
import type { Request } from 'express';
import { Refusal } from '../refusal.js';
import type { Verdict } from '../registry/budget.js';
import { idOf } from '../registry/identity.js';
import { StoreUnavailableError } from '../store/contract.js';
import { type Call, callOf } from './call.js';
import type { Decision, Objection, Outcome } from './dialects/dialect.js';
import { type HookEvent, isEssential, type ToolEvent } from './event.js';
import { type Effect, effectOn, gateDenial } from './gates/effect.js';
import { abandon, begin, close, finish, openingOf } from './gates/gate.js';
import { TIMEOUT_HEADER } from './hook-handlers.js';
import type { HarnessSettings } from './options.js';
import { runRules } from './rules.js';
import {
  fieldOf,
  type GateChanges,
  gateStateOf,
  type Marks,
  type Session,
  type SessionCaller,
} from './sessions.js';

const ALLOW: Decision = { action: 'allow' };
const STORE_DOWN: Objection = {
  action: 'deny',
  code: 'store_unavailable',
  reason: "The server's store is unavailable, so this call's gates cannot be checked. Retry soon.",
};
const CANNOT_ASK =
  "It needs a person's approval, which this harness cannot ask for. Tell the user.";
const NO_MARKS: Marks = () => [];

/** A call that is about to run. */
interface Check {
  settings: HarnessSettings;
  event: ToolEvent;
  caller: SessionCaller;
  req: Request;
  call: Call;
  effects: Effect[];
  /** What ties the call to its post-tool event, where a gate needs that. */
  key: string;
  /** Undefined once the store has failed. Nothing more is then asked of it. */
  session: Session | undefined;
}

/** Acts on one event, and gives the answer in its dialect. */
export async function answerEvent(
  settings: HarnessSettings,
  event: HookEvent,
  caller: SessionCaller,
  req: Request,
): Promise<object | Refusal> {
  const { sessions } = settings;
  if (event.phase === 'pre') {
    const decision = await checkCall(settings, event, caller, req);
    return decision instanceof Refusal ? decision : event.dialect.answer(decision);
  }
  const session = await sessions.record(caller, event);
  if (event.phase !== 'post') return {};
  const refusal = await openGates(settings, event, caller, session);
  const { nudge } = session;
  if (refusal || nudge === undefined) return refusal ?? {};
  // Only one of several events at once gets the nudge.
  const taken = await sessions.write(caller, {
    when: { field: 'nudge', is: nudge },
    remove: ['nudge'],
  });
  return (taken.written && event.dialect.nudgeAfterTool?.(nudge)) || {};
}

/** Judges a call by the budget, then the gates, then the rules. */
async function checkCall(
  settings: HarnessSettings,
  event: ToolEvent & { phase: 'pre' },
  caller: SessionCaller,
  req: Request,
): Promise<Decision | Refusal> {
  const { sessions, flood, gates } = settings;
  warnOfShortTimeout(settings, req);
  // Side by side, so that a slow store costs one time-out.
  const recorded = sessions.record(caller, event).catch(onOutage);
  const verdict = flood && (await Promise.all([flood.charge(caller, req), recorded]))[0];
  const session = await recorded;
  const call = callOf(event, caller, session);
  if (call instanceof Refusal) return call;

  const essential = isEssential(event.tool);
  const effects: Effect[] = [];
  for (const gate of gates) {
    const effect = effectOn(gate, call);
    if (effect) effects.push(essential ? { ...effect, blocked: 'never' } : effect);
  }
  const key = pairsByTool(event) || effects.some(({ opens }) => opens) ? runKeyOf(event, call) : '';
  if (key instanceof Refusal) return key;

  const check: Check = { settings, event, caller, req, call, effects, key, session };
  return conclude(check, await decide(check, essential ? undefined : verdict?.refusal), verdict);
}

async function decide(check: Check, overBudget: string | undefined): Promise<Decision> {
  const { settings, event, caller, req, call } = check;
  const { sessions, rules, dryRun } = settings;
  const gated = isGated(check);
  const readMarks = async () => (await useStore(check, () => sessions.marksOf(caller))) ?? NO_MARKS;
  let marks = gated ? await readMarks() : NO_MARKS;

  let objection: Objection | undefined = overBudget
    ? { action: 'deny', code: 'flood_blocked', reason: overBudget }
    : denialOf(check, check.session, marks);
  let waited = false;
  if (!objection && rules.length > 0) ({ objection, waited } = await runRules(settings, call, req));
  if (objection?.action === 'ask' && !event.dialect.asks) {
    objection = { ...objection, action: 'deny', code: 'ask_unsupported', hint: CANNOT_ASK };
  }
  if (objection?.action === 'deny' && !dryRun) return objection;

  // A close has to spend a mark that was made while the rules ran.
  if (waited && gated) marks = await readMarks();
  // What the call closes and begins is stored, and the gates are judged again in the same atomic
  // step, since another call may have closed one meanwhile.
  let denial: Objection | undefined;
  if (check.session && ((waited && gated) || changesOf(check, check.session, marks).size > 0)) {
    await useStore(check, (seen) =>
      sessions.changeGates(caller, seen, (session) => {
        denial = denialOf(check, session, marks);
        return denial && !dryRun ? new Map() : changesOf(check, session, marks);
      }),
    );
  }
  if (!check.session) denial = denialOf(check, undefined, marks);
  return objection?.action === 'deny' ? objection : (denial ?? objection ?? ALLOW);
}

/** Reports and notes the decision, and gives what the harness is to be told. */
async function conclude(check: Check, decision: Decision, verdict?: Verdict): Promise<Decision> {
  const { settings, event, caller, req, call } = check;
  const { core, sessions, flood, dryRun } = settings;
  const { action } = decision;
  const { code, gate } =
    action === 'allow' ? { code: 'allowed' as const, gate: undefined } : decision;
  const { harness } = call;
  const tool = idOf(call.tool);
  core.decisions.report(
    { part: 'harness', action, code, harness, tool, gate, dryRun },
    caller,
    req,
  );

  const nudge = verdict?.nudge;
  const answer = withNudge(dryRun ? ALLOW : decision, nudge);
  const set: Record<string, string> = {};
  if (action === 'deny') set.lastBlock = JSON.stringify({ at: core.now(), tool, code, gate });
  if (nudge && answer.action === 'allow' && event.dialect.nudgeAfterTool) set.nudge = nudge;
  const add = action === 'deny' ? { blockCount: 1 } : undefined;
  if (add || set.nudge) await useStore(check, () => sessions.write(caller, { set, add }));

  if (answer.action !== 'deny' && call.kind === 'mcp' && event.callId && check.session) {
    const charged = flood && verdict && !verdict.decision.blocked;
    const paid = charged ? { guard: flood.id, decision: verdict.decision } : undefined;
    // Awaited, since the call may reach the MCP router as soon as the harness has its answer.
    await core.announcedCalls.announce(caller, event.callId, paid);
  }
  return answer;
}

/** Whether some gate blocks the call or is closed by it, so that its state matters. */
function isGated({ effects }: Check): boolean {
  return effects.some(({ blocked, closes }) => blocked !== 'never' || closes);
}

/** That of the first gate in the way. `session` is absent while the store is down. */
function denialOf(check: Check, session: Session | undefined, marks: Marks): Objection | undefined {
  // A close that cannot be stored would leave its gate open when the store is back.
  if (!session) return isGated(check) ? STORE_DOWN : undefined;
  const { core, windowMs, unknownSession } = check.settings;
  if (unknownSession === 'allow' && !session.announced) return undefined;

  for (const effect of check.effects) {
    const { gate, blocked } = effect;
    if (blocked === 'never') continue;
    const field = fieldOf(gate, check.caller.agent);
    const state = gateStateOf(session, field);
    const opening = openingOf(gate, state, marks(gate.name, field), windowMs, core.now());
    if (!opening || blocked === 'always') return gateDenial(effect, state.miss);
  }
  return undefined;
}

/** What the call closes and begins, if it runs. */
function changesOf(check: Check, session: Session, marks: Marks): GateChanges {
  const { settings, event, caller, effects, key } = check;
  const changes: GateChanges = new Map();
  for (const gate of pairsByTool(event) ? settings.gates : []) {
    const field = fieldOf(gate, caller.agent);
    const state = gateStateOf(session, field);
    if (state.runs?.length) changes.set(field, abandon(state, key));
  }
  for (const { gate, closes, opens } of effects) {
    if (!closes && !opens) continue;
    const field = fieldOf(gate, caller.agent);
    let state = changes.get(field) ?? gateStateOf(session, field);
    if (closes) state = close(state, marks(gate.name, field));
    changes.set(field, opens ? begin(state, { ...opens, key }) : state);
  }
  return changes;
}

/** Opens the gates that a finished call has earned. */
async function openGates(
  { core, sessions, gates }: HarnessSettings,
  event: ToolEvent & { outcome: Outcome },
  caller: SessionCaller,
  seen: Session,
): Promise<Refusal | undefined> {
  const openable = gates.filter(({ openedBy }) => openedBy.length > 0);
  if (openable.length === 0) return undefined;
  const call = callOf(event, caller, seen);
  if (call instanceof Refusal) return call;
  const key = runKeyOf(event, call);
  if (key instanceof Refusal) return key;

  const changesTo = (session: Session) => {
    const changes: GateChanges = new Map();
    for (const gate of openable) {
      const field = fieldOf(gate, caller.agent);
      const state = gateStateOf(session, field);
      const begun = state.runs?.find((run) => run.key === key);
      const opens = begun ?? effectOn(gate, call)?.opens;
      if (!opens) continue;
      // Where nothing closes a gate, it does not matter when its prerequisite began.
      if (!begun && gate.closedBy.length > 0) changes.set(field, { ...state, miss: 'unseen' });
      else changes.set(field, finish(state, begun ?? { ...opens, key }, event.outcome, core.now()));
    }
    return changes;
  };
  if (changesTo(seen).size > 0) await sessions.changeGates(caller, seen, changesTo);
  return undefined;
}

function pairsByTool({ dialect, callId }: ToolEvent): boolean {
  return dialect.pairsBy === 'tool' && callId === undefined;
}

/** What ties a call's post-tool event to its pre-tool event. It keeps none of the input. */
function runKeyOf(event: ToolEvent, call: Call): string | Refusal {
  if (event.callId !== undefined) return event.callId;
  const { caller, server, tool, input, paths } = call;
  // A person may edit what a write puts in its file before it runs.
  const subject = call.kind === 'shell' ? input.command : call.kind === 'write' ? paths : input;
  const traits = [caller.agent, server, tool, pairsByTool(event) ? undefined : subject];
  try {
    return hash('sha256', JSON.stringify(traits), 'base64url');
  } catch {
    return new Refusal('event_too_large', "The tool's input is nested too deeply.");
  }
}

/** A window has one nudge, so a denial carries it too. */
function withNudge(decision: Decision, nudge: string | undefined): Decision {
  if (nudge === undefined) return decision;
  if (decision.action === 'allow') return { action: 'allow', nudge };
  return { ...decision, hint: decision.hint ? `${decision.hint} ${nudge}` : nudge };
}

async function useStore<T>(check: Check, work: (seen: Session) => Promise<T>) {
  try {
    return check.session && (await work(check.session));
  } catch (error) {
    return (check.session = onOutage(error));
  }
}

/** A call that no gate concerns passes while the store is down. Any other error is a fault. */
function onOutage(error: unknown): undefined {
  if (!(error instanceof StoreUnavailableError)) throw error;
}

function warnOfShortTimeout({ core, rules, ruleTimeoutMs }: HarnessSettings, req: Request): void {
  if (rules.length === 0 || !(Number(req.headers[TIMEOUT_HEADER]) <= ruleTimeoutMs)) return;
  core.warnings.warn(
    'hook_timeout_too_short',
    `A hook gives up before the rules' ${ruleTimeoutMs} ms have passed. ` +
      "Make its settings again with a timeoutMs above harnessGuard's ruleTimeoutMs.",
    req,
  );
}
