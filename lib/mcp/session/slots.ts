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

const UNPAIRED = Symbol('unpaired');
const NO_PRINCIPAL = Symbol('no principal');

/** Seats are counted by principal. Those that have none count together, in one of two groups. */
type Group = string | typeof UNPAIRED | typeof NO_PRINCIPAL;

interface Seat<Item> extends Pick<Caller, 'address'> {
  item: Item;
  kind: Visit['access']['kind'];
  group: Group;
}

/** The session that has given way, and the code of the limit that was reached. */
type Eviction<Item> = { victim: Item; code: (typeof LIMIT_CODES)[Limit] };

/** The policy of who may hold a server, and who gives way. It closes nothing itself. */
export class Slots<Item extends Occupant> {
  readonly #seats = new Map<Item, Seat<Item>>();
  readonly #groups = new Map<Group, Set<Seat<Item>>>();

  constructor(private readonly settings: McpSettings) {}

  get size(): number {
    return this.#seats.size;
  }

  /** Seats the item, in another's place if need be. A refused item keeps the slot that it had. */
  reserve(item: Item, { caller, access }: Visit): Eviction<Item> | Refusal | undefined {
    const { principal, address } = caller;
    const group: Group = access.kind === 'provisional' ? UNPAIRED : (principal ?? NO_PRINCIPAL);
    const seat: Seat<Item> = { item, kind: access.kind, address, group };
    const before = this.#seats.get(item);
    this.release(item);
    const limit = this.#limitReached(seat);
    const victim = limit && this.#victim(seat, limit);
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
    if (!seat) return;
    this.#seats.delete(item);
    const own = this.#groups.get(seat.group)!;
    own.delete(seat);
    if (own.size === 0) this.#groups.delete(seat.group);
  }

  #seat(seat: Seat<Item>): void {
    this.#seats.set(seat.item, seat);
    this.#groups.set(seat.group, (this.#groups.get(seat.group) ?? new Set<Seat<Item>>()).add(seat));
  }

  #limitReached({ group }: Seat<Item>): Limit | undefined {
    const { settings } = this;
    const own = group === UNPAIRED ? 'maxUnauthenticatedSessions' : 'maxSessionsPerIdentity';
    if (group !== NO_PRINCIPAL && (this.#groups.get(group)?.size ?? 0) >= settings[own]) return own;
    return this.size >= settings.maxSessions ? 'maxSessions' : undefined;
  }

  #victim({ group }: Seat<Item>, limit: Limit): Item | undefined {
    const { core, resurrects, evictAfterIdleMs } = this.settings;
    if (limit === 'maxSessionsPerIdentity') return idlest(this.#seatsOf(group));
    if (group === UNPAIRED) return resurrects ? idlest(this.#seatsOf(UNPAIRED)) : undefined;
    const unnamed = [...this.#seatsOf(NO_PRINCIPAL), ...this.#seatsOf(UNPAIRED)];
    const anonymous = resurrects ? idlest(unnamed) : undefined;
    if (anonymous || group === NO_PRINCIPAL) return anonymous;
    if (!resurrects) return this.#fromCrowd(unnamed);
    const idle = idlest(this.#seats.values(), isRebuildable);
    if (idle && core.now() - idle.usedAt >= evictAfterIdleMs) return idle;
    return this.#fromCrowd(unnamed) ?? this.#fromHeaviest();
  }

  #seatsOf(group: Group): Iterable<Seat<Item>> {
    return this.#groups.get(group) ?? [];
  }

  /** A few principals must not lock out the rest by opening sessions all the time. */
  #fromHeaviest(): Item | undefined {
    let found: Item | undefined;
    let most = MODEST_SESSIONS + 1;
    for (const own of this.#groups.values()) {
      const item = own.size >= most ? idlest(own, isRebuildable) : undefined;
      if (!item || (found && own.size === most && found.useNumber < item.useNumber)) continue;
      [found, most] = [item, own.size];
    }
    return found;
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

/** A paired session would lose its token. */
function isRebuildable({ kind }: Seat<Occupant>): boolean {
  return kind === 'direct';
}

/** The least recently used that has nothing running. */
function idlest<Item extends Occupant>(
  seats: Iterable<Seat<Item>>,
  matches?: (seat: Seat<Item>) => boolean,
): Item | undefined {
  let found: Item | undefined;
  for (const seat of seats) {
    const { item } = seat;
    if (found && found.useNumber < item.useNumber) continue;
    if (matches?.(seat) !== false && !item.busy) found = item;
  }
  return found;
}
