import { Claims } from '../answer/claims.js';
import { instanceOf } from '../answer/lease.js';
import { Waiter } from '../answer/waiting-room.js';
import { keyOf, type Place } from './line.js';
import type { TurnSettings } from './options.js';

/** Leads from a turn to the claim that holds its answer. */
export interface AnswerName {
  id: string;
  token: string;
  request: string;
  /** The claim is that of the request's idempotency key. */
  keyed: boolean;
  /** Names the record that keeps the turn joinable until a client has received it. */
  missedKey?: string | undefined;
}

/**
 * What any instance can learn of a turn from its id. A ticket is a claim that never has an answer:
 * it runs for as long as its turn runs or waits, and its `request` is an `AnswerName`, as JSON.
 */
export interface Ticket {
  id: string;
  /** `doubted`: its instance has gone silent, and has a few seconds to show that it is alive. */
  state: 'running' | 'doubted' | 'over';
  instance: string;
  /** A turn of `run` has none. */
  answer: AnswerName | null;
}

export function ticketKey(owner: string, id: string): string {
  return keyOf('ticket', owner, id);
}

/** Where a turn's end is announced. */
export function channelOf(id: string): string {
  return `turn:${id}`;
}

export async function readTicket(
  { core, records }: TurnSettings,
  owner: string,
  id: string,
): Promise<Ticket | undefined> {
  const record = await core.part(Claims).recordOf(records, owner, ticketKey(owner, id));
  if (!record) return undefined;
  const state = record.state !== 'running' ? 'over' : record.doubted ? 'doubted' : 'running';
  const answer = JSON.parse(record.request) as AnswerName | null;
  return { id, state, instance: instanceOf(record.token), answer };
}

/** Reads a ticket for as long as `waits` holds of it, or until `signal` aborts. */
export async function watchTicket(
  settings: TurnSettings,
  owner: string,
  id: string,
  waits: (ticket: Ticket) => boolean | Promise<boolean>,
  signal?: AbortSignal,
): Promise<Ticket | undefined> {
  const waiter = new Waiter(settings.core);
  signal?.addEventListener('abort', waiter.dismiss);
  try {
    for (;;) {
      const ticket = await readTicket(settings, owner, id);
      if (!ticket || ticket.state === 'over' || !(await waits(ticket))) return ticket;
      if (signal?.aborted || !(await waiter.sleep(channelOf(id)))) return ticket;
    }
  } finally {
    waiter.dismiss();
    signal?.removeEventListener('abort', waiter.dismiss);
  }
}

/** The ticket, once it is known whether its instance is alive. */
export function settledTicket(settings: TurnSettings, owner: string, id: string) {
  return watchTicket(settings, owner, id, ({ state }) => state === 'doubted');
}

/** The places whose turns still run or wait, each with its ticket. */
export async function withTickets(settings: TurnSettings, owner: string, places: Place[]) {
  const tickets = await Promise.all(places.map(({ id }) => settledTicket(settings, owner, id)));
  return places.flatMap((place, at) => {
    const ticket = tickets[at];
    return ticket?.state === 'running' ? [{ place, ticket }] : [];
  });
}
