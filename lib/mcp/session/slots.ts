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

/** Seats are counted by principal. Provisional sessions count together, under null. */
type Share = string | undefined | null;

interface Seat<Item> extends Pick<Caller, 'address'> {
  item: Item;
  kind: Visit['access']['kind'];
  share: Share;
}

/** The session that has given way, and the code of the limit that was reached. */
type Eviction<Item> = { victim: Item; code: (typeof LIMIT_CODES)[Limit] };

/** The policy of who may hold a server, and who gives way. It closes nothing itself. */
export class Slots<Item extends Occupant> {
  readonly #seats = new Map<Item, Seat<Item>>();
  readonly #shares = new Map<Share, Set<Seat<Item>>>();

  constructor(private readonly settings: McpSettings) {}

  get size(): number {
    return this.#seats.size;
  }

  /** Seats the item, in another's place if need be. A refused item keeps the slot that it had. */
  reserve(item: Item, { caller, access }: Visit): Eviction<Item> | Refusal | undefined {
    const { principal, address } = caller;
    const share = access.kind === 'provisional' ? null : principal;
    const seat = { item, kind: access.kind, address, share };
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
    const own = this.#shares.get(seat.share)!;
    own.delete(seat);
    if (own.size === 0) this.#shares.delete(seat.share);
  }

  #seat(seat: Seat<Item>): void {
    this.#seats.set(seat.item, seat);
    this.#shares.set(seat.share, (this.#shares.get(seat.share) ?? new Set<Seat<Item>>()).add(seat));
  }

  #limitReached({ share }: Seat<Item>): Limit | undefined {
    const { settings } = this;
    const own = share === null ? 'maxUnauthenticatedSessions' : 'maxSessionsPerIdentity';
    if (share !== undefined && (this.#shares.get(share)?.size ?? 0) >= settings[own]) return own;
    return this.size >= settings.maxSessions ? 'maxSessions' : undefined;
  }

  #victim({ share }: Seat<Item>, limit: Limit): Item | undefined {
    const { core, resurrects, evictAfterIdleMs } = this.settings;
    if (limit === 'maxSessionsPerIdentity') return idlest(this.#seatsOf(share));
    if (share === null) return resurrects ? idlest(this.#seatsOf(null)) : undefined;
    const unnamed = [...this.#seatsOf(undefined), ...this.#seatsOf(null)];
    const anonymous = resurrects ? idlest(unnamed) : undefined;
    if (anonymous || share === undefined) return anonymous;
    if (!resurrects) return this.#fromCrowd(unnamed);
    const idle = idlest(this.#seats.values(), isRebuildable);
    if (idle && core.now() - idle.usedAt >= evictAfterIdleMs) return idle;
    return this.#fromCrowd(unnamed) ?? this.#fromHeaviest();
  }

  #seatsOf(share: Share): Iterable<Seat<Item>> {
    return this.#shares.get(share) ?? [];
  }

  /** A few principals, each within its own limit, must not lock others out by opening sessions all the time. */
  #fromHeaviest(): Item | undefined {
    let found: Item | undefined;
    let most = MODEST_SESSIONS + 1;
    for (const own of this.#shares.values()) {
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
