import { type JsonBody, LIGHT } from '../http/json-body.js';
import type { Refusal } from '../refusal.js';
import { budgetOwnerOf } from '../registry/caller.js';
import { isPrincipalOwner } from '../store/owner.js';
import { DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_SESSIONS, type McpSettings } from './options.js';
import { jsonOf } from './protocol.js';
import { unavailable } from './refusals.js';
import { headerBytesOf, type Visit } from './visit.js';

const KIB = 2 ** 10;
const MIB = 2 ** 20;
/** What a slow call takes on the heap beside its request, as measured with 16 tools. */
const BYTES_PER_CALL = { session: 20 * KIB, stateless: 48 * KIB };
/** Addresses cost nothing to invent, so together they cannot take what principals need. */
const DEFAULT_LIMITS = { ownerPerKind: 24 * MIB, addresses: 36 * MIB, all: 44 * MIB };

const TOO_MUCH_RUNNING = unavailable(
  'request_limit_reached',
  'Too many calls, or too many large ones, are running. The server can raise maxSessions above ' +
    `${DEFAULT_MAX_SESSIONS}, or maxBodyBytes above ${DEFAULT_MAX_BODY_BYTES / MIB} MiB.`,
);

/**
 * Bounds the heap that the running requests of both eras hold between them. An owner's light and
 * heavy requests are counted apart, so that neither kind shuts the other out. A call is refused if its
 * owner would then hold more than was still free, so the heavy stop while there is room for the rest.
 */
export class RunningWork {
  readonly #held = { light: new Map<string, number>(), heavy: new Map<string, number>() };
  readonly #maxBytesEach: number;
  readonly #free: { addresses: number; all: number };

  constructor({ maxSessions, maxBodyBytes }: McpSettings) {
    const scale = Math.max(
      1,
      maxSessions / DEFAULT_MAX_SESSIONS,
      maxBodyBytes / DEFAULT_MAX_BODY_BYTES,
    );
    const { ownerPerKind, addresses, all } = DEFAULT_LIMITS;
    this.#maxBytesEach = Math.floor(scale * ownerPerKind);
    this.#free = { addresses: scale * addresses, all: scale * all };
  }

  /** Takes room for the calls of one POST, and returns the function that gives it back. */
  take(
    { req, caller }: Visit,
    body: JsonBody,
    era: keyof typeof BYTES_PER_CALL,
    calls: number,
  ): (() => void) | Refusal {
    const weight = weightOf(req, body);
    const wanted = calls * BYTES_PER_CALL[era] + headerBytesOf(req) + weight;
    // The heaviest body that may be read can run, but only with no other heavy one of its owner's.
    const bytes = Math.min(wanted, this.#maxBytesEach);
    const held = this.#held[weight > LIGHT ? 'heavy' : 'light'];
    const owner = budgetOwnerOf(caller);
    const { all, addresses } = this.#free;
    const room = Math.min(this.#maxBytesEach, all, isPrincipalOwner(owner) ? all : addresses);
    if ((held.get(owner) ?? 0) + bytes > room) return TOO_MUCH_RUNNING;
    this.#add(held, owner, bytes);
    return () => this.#add(held, owner, -bytes);
  }

  #add(held: Map<string, number>, owner: string, bytes: number): void {
    const own = (held.get(owner) ?? 0) + bytes;
    if (own > 0) held.set(owner, own);
    else held.delete(owner);
    this.#free.all -= bytes;
    if (!isPrincipalOwner(owner)) this.#free.addresses -= bytes;
  }
}

/** A body that the app has parsed comes with no weight, and counts as text. */
function weightOf({ headers }: Visit['req'], { value, weight }: JsonBody): number {
  const declared = headers['content-encoding'] ? undefined : headers['content-length'];
  return weight || 2 * Number(declared ?? jsonOf(value)?.length ?? 0);
}
