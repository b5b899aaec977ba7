import { setTimeout as sleep } from 'node:timers/promises';
import type { Claim } from '../answer/claim.js';
import type { DecisionCode } from '../codes.js';
import type { Caller } from '../registry/caller.js';
import { JOINABLE_MS, type Line, type Place } from './line.js';
import type { StopReason, TurnEndReason, TurnSettings } from './options.js';
import { report } from './refusals.js';
import { channelOf } from './ticket.js';
import { Turns } from './turns.js';

const RETRY_MS = 100;

const STOP_CODES: Partial<Record<StopReason, DecisionCode>> = {
  stopped: 'turn_stopped',
  'session-ended': 'turn_stopped',
  interrupted: 'turn_interrupted',
  abandoned: 'turn_abandoned',
  shutdown: 'shutting_down',
};

/** One turn in this process, from when it takes a place in its session until it leaves. */
export class Turn {
  readonly id: string;
  readonly signal: AbortSignal;
  /** Why it was stopped, once it has been. */
  stopped: StopReason | undefined;
  #phase:
    | { state: 'waiting' }
    | { state: 'running'; uncount: () => Promise<void> }
    | { state: 'ended'; freed: Promise<void> } = { state: 'waiting' };
  readonly #stopping = new AbortController();
  readonly #turns: Turns;

  constructor(
    readonly settings: TurnSettings,
    readonly caller: Caller,
    readonly line: Line,
    readonly place: Place,
    readonly ticket: Claim,
  ) {
    this.id = place.id;
    this.signal = this.#stopping.signal;
    this.#turns = settings.core.part(Turns);
    this.#turns.add(this);
  }

  get state(): 'waiting' | 'running' | 'ended' {
    return this.#phase.state;
  }

  /** `uncount` gives back its share of `maxTurnsPerPrincipal`. */
  begin(uncount: () => Promise<void>): void {
    this.#phase = { state: 'running', uncount };
  }

  /** Aborts the signal. Whoever runs the turn hears that, and ends it. */
  stop(reason: StopReason): void {
    if (this.stopped || this.state === 'ended') return;
    this.stopped = reason;
    const code = this.state === 'running' && STOP_CODES[reason];
    if (code) report(this.settings, { action: 'stop', code, turn: this.id }, this.caller);
    this.#stopping.abort(new DOMException(`The turn has ended: ${reason}.`, 'AbortError'));
  }

  /** Frees the session, and never rejects. `missed`: its answer is whole, but its client has gone. */
  end(reason: TurnEndReason, missed = false): Promise<void> {
    const phase = this.#phase;
    if (phase.state === 'ended') return phase.freed;
    const began = phase.state === 'running';
    const freed = this.#free(began ? phase.uncount : undefined, missed);
    this.#phase = { state: 'ended', freed };
    void Promise.all([freed, began && this.#tellApp(reason)]).then(() => this.#turns.remove(this));
    return freed;
  }

  /** Resolves to whether the same request can now join this turn, if any ever could. */
  async markMissed(): Promise<boolean> {
    try {
      if (this.place.request !== undefined) await this.line.markMissed(this.place);
      return true;
    } catch {
      return false;
    }
  }

  renew(): void {
    if (this.state === 'running')
      this.line.renew(this.place, this.ticket.lease.pinned).catch(() => {});
  }

  /** A retry that finds the session free must also find the turn that it missed. */
  async #free(uncount: (() => Promise<void>) | undefined, missed: boolean): Promise<void> {
    const [marked] = await Promise.all([!missed || this.markMissed(), uncount?.()]);
    if (marked) await this.#leave(uncount !== undefined);
    else void this.#leaveAfterOutage();
  }

  async #leaveAfterOutage(): Promise<void> {
    for (let waited = 0; waited < JOINABLE_MS && !this.ticket.settled; waited += RETRY_MS) {
      await sleep(RETRY_MS, undefined, { ref: false });
      if (await this.markMissed()) break;
    }
    await this.#leave(true);
  }

  async #leave(began: boolean): Promise<void> {
    const { ticket, line, place, settings } = this;
    const left = line.leave(place, ticket.lease.pinned).catch(() => {});
    await Promise.all([began ? ticket.end() : ticket.release(), left]);
    settings.core.store.publish(channelOf(this.id), 'over').catch(() => {});
  }

  async #tellApp(reason: TurnEndReason): Promise<void> {
    const { onEnd, core } = this.settings;
    try {
      await onEnd?.({ id: this.id, caller: this.caller, reason });
    } catch (error) {
      core.warnings.fault('turn_end_failed', '"onEnd" threw', error);
    }
  }
}
