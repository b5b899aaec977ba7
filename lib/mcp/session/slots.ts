import type { Refusal } from '../../refusal.js';
import type { Caller } from '../../registry/caller.js';
import { Crowd } from '../crowd.js';
import type { McpSettings } from '../options.js';
import { unavailable } from '../refusals.js';
import type { Visit } from '../visit.js';

export interface Occupant {
  readonly busy: boolean;
  readonly usedAt: number;
  /** Orders uses that the clock cannot tell apart. */
  readonly useNumber: number;
}

const LIMIT_CODES = {
  maxSessions: 'session_limit_reached',
  maxSessionsPerIdentity: 'identity_limit_reached',
  maxUnauthenticatedSessions: 'provisional_limit_reached',
} as const;

/** A principal that holds no more than this keeps them for `evictAfterIdleMs`. */
const MODEST_SESSIONS = 8;

type Limit = keyof typeof LIMIT_CODES;

interface Seat<Item> extends Pick<Caller, 'principal' | 'address'> {
  item: Item;
  kind: Visit['access']['kind'];
}

/** The session that has given way, and the code of the limit that was reached. */
type Eviction<Item> = { victim: Item; code: (typeof LIMIT_CODES)[Limit] };

/** The policy of who may hold a server, and who gives way. It closes nothing itself. */
export class Slots<Item extends Occupant> {
  readonly #seats = new Map<Item, Seat<Item>>();
  /** How many seats each principal has. Provisional sessions count together, under null. */
  readonly #counts = new Map<string | null | undefined, number>();

  constructor(private readonly settings: McpSettings) {}

  get size(): number {
    return this.#seats.size;
  }

  /** Seats the item, in another's place if need be. A refused item keeps the slot that it had. */
  reserve(item: Item, { caller, access }: Visit): Eviction<Item> | Refusal | undefined {
    const seat = { item, kind: access.kind, principal: caller.principal, address: caller.address };
    const before = this.#seats.get(item);
    this.release(item);
    const limit = this.#limitReached(seat);
    const victim = limit && this.#victim(seat, [...this.#seats.values()], limit);
    if (limit && !victim) {
      if (before) this.#seat(before);
      const detail = `All ${this.settings[limit]} sessions allowed by ${limit} are in use.`;
      return unavailable(LIMIT_CODES[limit], detail);
    }
    if (victim) this.release(victim);
    this.#seat(seat);
    return victim && { victim, code: LIMIT_CODES[limit] };
  }

  release(item: Item): void {
    const seat = this.#seats.get(item);
    if (seat) this.#count(seat, -1);
    this.#seats.delete(item);
  }

  #seat(seat: Seat<Item>): void {
    this.#seats.set(seat.item, seat);
    this.#count(seat, 1);
  }

  #count({ kind, principal }: Seat<Item>, change: number): number {
    const share = kind === 'provisional' ? null : principal;
    const count = (this.#counts.get(share) ?? 0) + change;
    if (count > 0) this.#counts.set(share, count);
    else this.#counts.delete(share);
    return count;
  }

  #limitReached(seat: Seat<Item>): Limit | undefined {
    const { settings } = this;
    const own =
      seat.kind === 'provisional' ? 'maxUnauthenticatedSessions' : 'maxSessionsPerIdentity';
    const bound = seat.kind === 'provisional' || seat.principal !== undefined;
    if (bound && this.#count(seat, 0) >= settings[own]) return own;
    return this.size >= settings.maxSessions ? 'maxSessions' : undefined;
  }

  #victim({ kind, principal }: Seat<Item>, others: Seat<Item>[], limit: Limit): Item | undefined {
    const { core, resurrects, evictAfterIdleMs } = this.settings;
    if (limit === 'maxSessionsPerIdentity') {
      return idlest(others.filter((each) => each.principal === principal));
    }
    const rebuildable = resurrects ? others : [];
    if (kind === 'provisional') return idlest(rebuildable.filter((each) => each.kind === kind));
    const anonymous = idlest(rebuildable.filter((each) => each.principal === undefined));
    if (anonymous || principal === undefined) return anonymous;
    // A paired session would lose its token.
    const idle = idlest(rebuildable.filter((each) => each.kind === 'direct'));
    if (idle && core.now() - idle.usedAt >= evictAfterIdleMs) return idle;
    return (
      this.#fromCrowd(others.filter((each) => each.principal === undefined)) ??
      this.#fromHeaviest(rebuildable.filter((each) => each.kind === 'direct'))
    );
  }

  /** Nor must a few principals, each within its own limit, by opening sessions all the time. */
  #fromHeaviest(seats: Seat<Item>[]): Item | undefined {
    const resting = seats.filter(({ item }) => !item.busy);
    const most = resting.reduce((held, seat) => Math.max(held, this.#count(seat, 0)), 0);
    if (most <= MODEST_SESSIONS) return undefined;
    return idlest(resting.filter((seat) => this.#count(seat, 0) === most));
  }

  /** Callers with no principal must not lock users out by keeping most of the slots in use. */
  #fromCrowd(seats: Seat<Item>[]): Item | undefined {
    const { maxSessions, maxSessionsPerIdentity } = this.settings;
    if (seats.length <= Math.max(maxSessions / 2, maxSessionsPerIdentity)) return undefined;
    const crowd = new Crowd<Item>();
    seats.sort(({ item: a }, { item: b }) => +a.busy - +b.busy || a.useNumber - b.useNumber);
    for (const { item, address } of seats) crowd.add(item, address);
    return crowd.evict();
  }
}

/** The least recently used that has nothing running. */
function idlest<Item extends Occupant>(seats: Seat<Item>[]): Item | undefined {
  let found: Item | undefined;
  for (const { item } of seats) {
    if ((!found || item.useNumber < found.useNumber) && !item.busy) found = item;
  }
  return found;
}
