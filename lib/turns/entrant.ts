import { randomUUID } from 'node:crypto';
import type { Request } from 'express';
import type { Claim } from '../answer/claim.js';
import { Claims } from '../answer/claims.js';
import { workOf } from '../answer/lease.js';
import { Refusal, SHUTTING_DOWN } from '../refusal.js';
import { budgetOwnerOf, type Caller, type CallerLike, scopeOf } from '../registry/caller.js';
import { idOf } from '../registry/identity.js';
import { excludes, keyOf, Line, type Place } from './line.js';
import type { TurnSettings } from './options.js';
import {
  IN_PROGRESS,
  REFUSAL_BY_OUTCOME,
  QUEUE_FULL,
  refusalFor,
  report,
  STOPPED,
} from './refusals.js';
import {
  type AnswerName,
  readTicket,
  type Ticket,
  ticketKey,
  watchTicket,
  withTickets,
} from './ticket.js';
import { Turn } from './turn.js';
import { Turns } from './turns.js';

const MAX_WAITING = 32;
/** A client can invent tenants, and each has a queue of its own in the one record. */
const MAX_IN_LINE = 256;

/** A request for a turn. */
export interface Prompt {
  caller: Caller;
  /** Where its answer goes: into a claim of its own, into that of its idempotency key, or nowhere. */
  answer: 'own' | Claim | 'none';
  /** Its fingerprint, if it may join a turn that has the same. */
  request?: string | undefined;
  /** Turns that it has tried to join, and which had no answer for it. */
  tried?: ReadonlySet<string>;
  /** Aborts when its client has gone. */
  left?: AbortSignal;
  req?: Request;
}

/** A turn that has a place in line, and the ids of those that it has to wait for. */
type Placed = { outcome: 'placed'; turn: Turn; ahead: string[] };

export type Entry =
  | { outcome: 'begun'; turn: Turn; answer: Claim | undefined }
  | { outcome: 'joined'; ticket: Ticket; finished: boolean }
  | { outcome: 'refused'; refusal: Refusal };

/** The caller, with the session that this guard finds in a request. */
export async function callerOf(settings: TurnSettings, source: CallerLike): Promise<Caller> {
  const caller = settings.core.callers.callerOf(source);
  if (!settings.session || !('headers' in source)) return caller;
  return { ...caller, session: idOf(await settings.session(source as Request)) };
}

/** One prompt on its way into its session. */
export class Entrant {
  readonly #line: Line;
  readonly #place: Place;
  #turn: Turn | undefined;
  #answer: Claim | undefined;

  constructor(
    private readonly settings: TurnSettings,
    private readonly prompt: Prompt,
  ) {
    const { caller, answer, request } = prompt;
    const everywhere = answer === 'none' && caller.tenant === undefined;
    this.#line = new Line(settings, caller);
    this.#place = { id: randomUUID(), scope: scopeOf(caller), everywhere, request };
    if (typeof answer === 'object') this.#answer = answer;
  }

  async decide(): Promise<Entry> {
    let entry: Entry | Refusal | undefined;
    try {
      entry = await this.#enter().catch(refusalFor);
      return entry instanceof Refusal ? { outcome: 'refused', refusal: entry } : entry;
    } finally {
      if (!entry || entry instanceof Refusal || entry.outcome !== 'begun') await this.#withdraw();
    }
  }

  async #enter(): Promise<Entry | Refusal> {
    const { core, onBusy } = this.settings;
    // A prompt that has to try twice must not be overtaken by the next one to this instance.
    const placed = await (onBusy === 'reject'
      ? this.#takePlace()
      : core.part(Turns).inOrder(this.#line.key, () => this.#takePlace()));
    if (!placed) return QUEUE_FULL;
    if (placed instanceof Refusal || placed.outcome !== 'placed') return placed;
    if (placed.ahead.length > 0) await this.#waitFor(placed.turn, placed.ahead);
    return this.#begin(placed.turn);
  }

  async #takePlace(): Promise<Placed | Entry | Refusal> {
    const { settings, prompt } = this;
    const place = this.#place;
    for (;;) {
      if (settings.core.draining) return SHUTTING_DOWN;
      const read = await this.#line.read();
      const live = await withTickets(settings, prompt.caller.owner, read);
      const rivals = live.filter((each) => excludes(each.place, place));
      const joined = await this.#findTwin(rivals);
      if (joined) return joined;
      if (rivals.length > 0 && settings.onBusy === 'reject') return IN_PROGRESS;
      if (rivals.length > MAX_WAITING || live.length >= MAX_IN_LINE) return QUEUE_FULL;

      const turn = this.#turn ?? (await this.#open());
      if (turn instanceof Refusal) return turn;
      const places = [...live.map((each) => each.place), place];
      const written = await this.#line.replace(read, places, turn.ticket.lease.pinned);
      if (written === 'full') return REFUSAL_BY_OUTCOME.full;
      const ahead = rivals.map(({ ticket }) => ticket.id);
      if (written === 'written') return { outcome: 'placed', turn, ahead };
    }
  }

  /** The turn of an earlier copy of this request, which still runs or which nobody has received. */
  async #findTwin(rivals: { place: Place; ticket: Ticket }[]): Promise<Entry | undefined> {
    const { settings, prompt } = this;
    const { request, tried, caller } = prompt;
    if (request === undefined) return undefined;
    // Where each prompt interrupts, all but the latest are being stopped.
    const joinable = settings.onBusy === 'interrupt' ? rivals.slice(-1) : rivals;
    const twin = joinable.find(({ place }) => place.request === request && !tried?.has(place.id));
    if (twin) return { outcome: 'joined', ticket: twin.ticket, finished: false };

    const id = await this.#line.missed(this.#place);
    const ticket = id && !tried?.has(id) && (await readTicket(settings, caller.owner, id));
    return ticket ? { outcome: 'joined', ticket, finished: true } : undefined;
  }

  /** Both claims come before the place in line, which leads other requests to them. */
  async #open(): Promise<Turn | Refusal> {
    const { settings, prompt } = this;
    const { caller } = prompt;
    const { id } = this.#place;
    if (prompt.answer === 'own') {
      const answer = await this.#claim(keyOf('answer', caller.owner, id), id, caller.session);
      if (answer instanceof Refusal) return answer;
      this.#answer = answer;
    }
    // It has no session, since `endSession` must not free the session before the turn has stopped.
    const ticket = await this.#claim(ticketKey(caller.owner, id), JSON.stringify(this.#answerName));
    if (ticket instanceof Refusal) return ticket;
    return (this.#turn = new Turn(settings, caller, this.#line, this.#place, ticket));
  }

  get #answerName(): AnswerName | null {
    if (!this.#answer) return null;
    const { work, token, request } = this.#answer.lease;
    const missedKey = this.#place.request && this.#line.missedKey(this.#place);
    return { id: work.id, token, request, keyed: this.prompt.answer !== 'own', missedKey };
  }

  async #claim(id: string, request: string, session?: string): Promise<Claim | Refusal> {
    const { settings, prompt } = this;
    const work = { ...workOf(prompt.caller, prompt.req, id, request), session };
    const admission = await settings.core.part(Claims).admit(work, settings);
    if (admission.outcome === 'claimed') return admission.claim;
    // The id is new, so there is no answer to find.
    return 'answer' in admission
      ? REFUSAL_BY_OUTCOME.mismatch
      : REFUSAL_BY_OUTCOME[admission.outcome];
  }

  async #waitFor(turn: Turn, ahead: string[]): Promise<void> {
    const { settings, prompt } = this;
    const { caller, left, req } = prompt;
    if (settings.onBusy === 'interrupt') {
      const turns = settings.core.part(Turns);
      const stop = (id: string) =>
        turns.stop(settings, caller.owner, id, 'interrupted', turn.signal);
      await Promise.all(ahead.map(stop));
      return;
    }

    report(settings, { action: 'queue', code: 'turn_queued', turn: turn.id }, caller, req);
    const giveUp = () => turn.stop('abandoned');
    if (left?.aborted) return giveUp();
    left?.addEventListener('abort', giveUp);
    try {
      for (const id of ahead.toReversed()) {
        await watchTicket(settings, caller.owner, id, () => true, turn.signal);
      }
    } finally {
      left?.removeEventListener('abort', giveUp);
    }
  }

  async #begin(turn: Turn): Promise<Entry | Refusal> {
    const { settings, prompt } = this;
    const { core } = settings;
    if (!turn.stopped) {
      const uncount = await core.part(Turns).headcount.take(settings, budgetOwnerOf(prompt.caller));
      if (!uncount) return REFUSAL_BY_OUTCOME['too-many'];
      if (!turn.stopped && !core.draining) {
        turn.begin(uncount);
        return { outcome: 'begun', turn, answer: this.#answer };
      }
      await uncount();
    }
    return core.draining ? SHUTTING_DOWN : STOPPED;
  }

  /** Those who had joined this prompt try again by themselves, unless it was stopped for them too. */
  async #withdraw(): Promise<void> {
    const turn = this.#turn;
    await turn?.end('failed');
    if (this.prompt.answer !== 'own') return;
    const stopped = turn?.stopped && turn.stopped !== 'abandoned' && turn.stopped !== 'shutdown';
    await (stopped ? this.#answer?.stop() : this.#answer?.release());
  }
}
