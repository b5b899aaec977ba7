import { setTimeout as sleep } from 'node:timers/promises';
import { inSlices } from '../in-slices.js';
import type { Core, Dropped, Part, Snapshot } from '../registry/core.js';
import type { Records, Subscription } from '../store/contract.js';
import { isDropped } from '../store/owner.js';
import { Headcount } from './headcount.js';
import { type StopReason, turnRecords, type TurnSettings } from './options.js';
import { type Ticket, watchTicket } from './ticket.js';
import type { Turn } from './turn.js';

const RENEW_EVERY_MS = 10_000;
const CLOSE_GRACE_MS = 2000;
const MAX_ARRIVING = 256;

/** The turns in this process, and the ways in which others reach them. */
export class Turns implements Part {
  readonly headcount: Headcount;
  /** A turn stays here until its session is free and `onEnd` has settled. */
  readonly #byId = new Map<string, Turn>();
  /** For each session, the prompts that are on their way into its line. */
  readonly #arriving = new Map<string, { count: number; last: Promise<unknown> }>();
  readonly #stops: Subscription;
  readonly #records: Records;
  #timer: NodeJS.Timeout | undefined;
  #onEmpty: (() => void) | undefined;

  constructor(private readonly core: Core) {
    this.headcount = new Headcount(core);
    this.#records = turnRecords(core);
    this.#stops = core.store.subscribe(`turns:${core.instanceId}`, (message) => {
      const [id, reason] = JSON.parse(message) as [string, StopReason];
      this.#byId.get(id)?.stop(reason);
    });
  }

  add(turn: Turn): void {
    this.#byId.set(turn.id, turn);
    this.#timer ??= setInterval(() => this.#renew(), RENEW_EVERY_MS).unref();
  }

  remove(turn: Turn): void {
    this.#byId.delete(turn.id);
    if (this.#byId.size === 0) this.#onEmpty?.();
  }

  /** Lets the prompts of a session into its line one by one. Undefined if too many are arriving. */
  async inOrder<Result>(line: string, enter: () => Promise<Result>): Promise<Result | undefined> {
    const arriving = this.#arriving.get(line) ?? { count: 0, last: Promise.resolve() };
    if (arriving.count >= MAX_ARRIVING) return undefined;
    this.#arriving.set(line, arriving);
    arriving.count += 1;
    try {
      return await (arriving.last = arriving.last.then(enter, enter));
    } finally {
      if (--arriving.count === 0) this.#arriving.delete(line);
    }
  }

  running(): Turn[] {
    return [...this.#byId.values()].filter(({ state }) => state === 'running');
  }

  /** Stops a turn on any instance, and resolves once it is over or `signal` has aborted. */
  stop(settings: TurnSettings, owner: string, id: string, reason: StopReason, signal: AbortSignal) {
    // A message may be lost, so it is sent again at each look.
    const ask = async ({ instance }: Ticket) => {
      if (instance === this.core.instanceId) this.#byId.get(id)?.stop(reason);
      else await this.core.store.publish(`turns:${instance}`, JSON.stringify([id, reason]));
      return true;
    };
    return watchTicket(settings, owner, id, ask, signal);
  }

  endSession(dropped: Dropped): void {
    for (const turn of this.#byId.values()) {
      if (isDropped(turn.caller, dropped)) turn.stop('session-ended');
    }
  }

  forget(dropped: Dropped): void {
    this.endSession(dropped);
  }

  reset(): void {
    for (const turn of this.#byId.values()) turn.stop('session-ended');
  }

  async report(snapshot: Snapshot): Promise<void> {
    const usage = await this.#records.usage(this.core.now());
    snapshot.turns = { ...usage, running: this.running().length };
  }

  drain(): Promise<void> {
    for (const turn of this.#byId.values()) if (turn.state === 'waiting') turn.stop('shutdown');
    return this.#untilEmpty();
  }

  /** `onEnd` gets a moment to save what was stopped, before the app closes its own connections. */
  async close(): Promise<void> {
    clearInterval(this.#timer);
    this.#stops.cancel();
    for (const turn of this.#byId.values()) turn.stop('shutdown');
    const waiting = new AbortController();
    await Promise.race([this.#untilEmpty(), sleep(CLOSE_GRACE_MS, undefined, waiting)]);
    waiting.abort();
  }

  #untilEmpty(): Promise<void> {
    return new Promise((resolve) => (this.#byId.size > 0 ? (this.#onEmpty = resolve) : resolve()));
  }

  #renew(): void {
    this.headcount.renew();
    void inSlices(this.#byId.values(), (turn) => turn.renew());
    if (this.#byId.size > 0 || !this.headcount.idle) return;
    clearInterval(this.#timer);
    this.#timer = undefined;
  }
}
