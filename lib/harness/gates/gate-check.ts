import { ownerMarkOf } from '../../registry/gate-marks.js';
import { type GateChanges, gateStateOf } from '../../registry/harness-sessions.js';
import type { Fields } from '../../store/contract.js';
import type { Call } from '../call.js';
import type { Decision } from '../decision.js';
import type { Dialect, ToolEvent } from '../dialects/dialect.js';
import type { HarnessSettings } from '../options.js';
import type { SessionFields } from '../session-record.js';
import { isEssential } from '../tools.js';
import { gateDenial, STORE_DOWN } from './denial.js';
import { type Effect, effectOn } from './effect.js';
import { foldersOf } from './folders.js';
import { runKeyOf } from './run-key.js';
import { abandon, begin, close, fieldOf, openingOf } from './transitions.js';

/** What all the gates say to a call that is about to run. It never touches the store. */
export class GateCheck {
  /** Some gate blocks the call or is closed by it, so its state matters. */
  readonly needsState: boolean;
  /** The owner's marks that name no session, to be set where `needsState`. */
  marks: Fields | undefined;
  readonly #effects: Effect[] = [];

  constructor(
    private readonly settings: HarnessSettings,
    private readonly dialect: Dialect,
    private readonly event: ToolEvent,
    private readonly call: Call,
    session: SessionFields | undefined,
  ) {
    const folders = foldersOf(call, session);
    for (const gate of settings.gates) {
      const effect = effectOn(gate, call, folders);
      if (!effect) continue;
      this.#effects.push(isEssential(event.tool) ? { ...effect, blocked: 'never' } : effect);
    }
    this.needsState = this.#effects.some(({ blocked, closes }) => blocked !== 'never' || closes);
  }

  /** That of the first gate in the way. `session` is absent while the store is down. */
  denial(session: SessionFields | undefined): Decision | undefined {
    // A close that cannot be stored would leave its gate open when the store is back.
    if (!session) return this.needsState ? STORE_DOWN : undefined;
    const { core, windowMs, unknownSession } = this.settings;
    if (unknownSession === 'allow' && !session.announced) return undefined;

    for (const effect of this.#effects) {
      const { gate, blocked } = effect;
      if (blocked === 'never') continue;
      const state = gateStateOf(session, fieldOf(gate, this.call.caller.agent));
      const mark = ownerMarkOf(this.marks, gate.name);
      const open = blocked === 'while-shut' && openingOf(gate, state, mark, windowMs, core.now());
      if (!open) return gateDenial(effect, state.miss);
    }
    return undefined;
  }

  /** What the call closes and begins, if it runs. */
  changes(session: SessionFields): GateChanges {
    const { event, dialect, call } = this;
    const changes: GateChanges = new Map();
    const key = () => runKeyOf(event, call, dialect);
    if (dialect.pairsBy === 'tool' && event.callId === undefined) {
      for (const gate of this.settings.gates) {
        const field = fieldOf(gate, call.caller.agent);
        const state = gateStateOf(session, field);
        if (state.runs?.length) changes.set(field, abandon(state, key()));
      }
    }
    for (const { gate, closes, opens } of this.#effects) {
      if (!closes && !opens) continue;
      const field = fieldOf(gate, call.caller.agent);
      let state = changes.get(field) ?? gateStateOf(session, field);
      if (closes) state = close(state, ownerMarkOf(this.marks, gate.name));
      changes.set(field, opens ? begin(state, { ...opens, key: key() }) : state);
    }
    return changes;
  }
}
