import type { JsonBody } from '../http/json-body.js';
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
const DEFAULT_LIMITS = { owner: 16 * MIB, addresses: 32 * MIB, all: 40 * MIB };

/** The reader does not weigh a body up to this size, so it counts as the densest JSON. */
const SHORT_BODY_BYTES = 2 * KIB;
const MAX_WEIGHT_OF_BYTE = 20;

const TOO_MUCH_RUNNING = unavailable(
  'request_limit_reached',
  'Too many requests, or too many large ones, are running. The server can raise maxSessions.',
);

/**
 * Bounds the heap that the running requests of both eras hold between them. Nobody may hold more
 * than is still free, so the heavy are refused while there is yet room for the light.
 */
export class RunningWork {
  readonly #held = new Map<string, number>();
  readonly #maxBytesEach: number;
  readonly #free: { addresses: number; all: number };

  constructor({ maxSessions, maxBodyBytes }: McpSettings) {
    const scale = Math.max(
      1,
      maxSessions / DEFAULT_MAX_SESSIONS,
      maxBodyBytes / DEFAULT_MAX_BODY_BYTES,
    );
    const { owner, addresses, all } = DEFAULT_LIMITS;
    this.#maxBytesEach = Math.floor(scale * owner);
    this.#free = { addresses: scale * addresses, all: scale * all };
  }

  /** Takes room for the calls of one POST, and returns the function that gives it back. */
  take(
    { req, caller }: Visit,
    body: JsonBody,
    era: keyof typeof BYTES_PER_CALL,
    calls: number,
  ): (() => void) | Refusal {
    const weight = calls * BYTES_PER_CALL[era] + headerBytesOf(req) + weightOf(req, body);
    // The heaviest body that may be read can run, but only with nothing else of its owner's.
    const bytes = Math.min(weight, this.#maxBytesEach);
    const owner = budgetOwnerOf(caller);
    const { all, addresses } = this.#free;
    const room = Math.min(this.#maxBytesEach, all, isPrincipalOwner(owner) ? all : addresses);
    if ((this.#held.get(owner) ?? 0) + bytes > room) return TOO_MUCH_RUNNING;
    this.#add(owner, bytes);
    return () => this.#add(owner, -bytes);
  }

  #add(owner: string, bytes: number): void {
    const held = (this.#held.get(owner) ?? 0) + bytes;
    if (held > 0) this.#held.set(owner, held);
    else this.#held.delete(owner);
    this.#free.all -= bytes;
    if (!isPrincipalOwner(owner)) this.#free.addresses -= bytes;
  }
}

/** Nor does it weigh a body that the app has parsed, which counts as text. */
function weightOf({ headers }: Visit['req'], { value, weight }: JsonBody): number {
  const declared = headers['content-encoding'] ? undefined : headers['content-length'];
  const bytes = Number(declared ?? jsonOf(value)?.length ?? 0);
  return Math.max(weight || 2 * bytes, MAX_WEIGHT_OF_BYTE * Math.min(bytes, SHORT_BODY_BYTES));
}
