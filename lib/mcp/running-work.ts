import { LIGHT } from '../http/json-body.js';
import type { Refusal } from '../refusal.js';
import { isPrincipalOwner } from '../store/owner.js';
import { DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_SESSIONS, type McpSettings } from './options.js';
import { isRequest, type Message } from './protocol.js';
import { unavailable } from './refusals.js';
import { headerBytesOf, isStateless, type Visit } from './visit.js';

const KIB = 2 ** 10;
const MIB = 2 ** 20;
/** What a slow call takes on the heap beside its request, as measured with 16 tools. */
const BYTES_PER_CALL = { session: 20 * KIB, stateless: 48 * KIB };
/** Addresses cost nothing to invent, so together they cannot take what principals need. */
const LIMITS = { ownerPerKind: 24 * MIB, addresses: 36 * MIB, all: 44 * MIB };
/** An owner's first heavy call leaves room for light calls, and its later ones for others' first. */
const LEFT_FREE = { first: 4 * MIB, later: 12 * MIB };

const TOO_MUCH_RUNNING = unavailable(
  'request_limit_reached',
  'Too many calls, or too many large ones, are running. The server can raise maxSessions above ' +
    `${DEFAULT_MAX_SESSIONS}, or maxBodyBytes above ${DEFAULT_MAX_BODY_BYTES / MIB} MiB.`,
);

/**
 * Bounds the heap that the running requests of both eras hold between them. An owner's kinds of
 * request are counted apart, so that no kind shuts out another. A call is refused if its owner would
 * then hold more than was still free, so those who hold much stop while there is room for the rest.
 */
export class RunningWork {
  /** By kind and owner. */
  readonly #held = new Map<string, number>();
  readonly #scale: number;
  readonly #free: { addresses: number; all: number };

  constructor({ maxSessions, maxBodyBytes }: McpSettings) {
    const scale = Math.max(
      1,
      maxSessions / DEFAULT_MAX_SESSIONS,
      maxBodyBytes / DEFAULT_MAX_BODY_BYTES,
    );
    this.#scale = scale;
    this.#free = { addresses: scale * LIMITS.addresses, all: scale * LIMITS.all };
  }

  /** Takes room for the messages of one POST, and returns the function that gives it back. */
  take(
    { req }: Visit,
    owner: string,
    messages: Message[],
    weight: number,
  ): (() => void) | Refusal | undefined {
    const stateless = messages.some((message) => isStateless(req, message));
    // In a session, a notification or an answer needs no server, and running work may wait for it.
    const calls = stateless ? messages : messages.filter(isRequest);
    if (calls.length === 0) return undefined;
    const perCall = BYTES_PER_CALL[stateless ? 'stateless' : 'session'];
    const maxEach = Math.floor(this.#scale * LIMITS.ownerPerKind);
    // The heaviest body that may be read can run, but only with no other heavy one of its owner's.
    const bytes = Math.min(calls.length * perCall + headerBytesOf(req) + weight, maxEach);
    const kind = weight > LIGHT ? 'heavy' : calls.every(cancelsTask) ? 'cancel' : 'light';
    const key = `${kind} ${owner}`;
    const held = this.#held.get(key) ?? 0;
    const { all, addresses } = this.#free;
    const free = isPrincipalOwner(owner) ? all : Math.min(all, addresses);
    const toLeave = kind === 'heavy' ? this.#scale * LEFT_FREE[held > 0 ? 'later' : 'first'] : 0;
    if (held + bytes > Math.min(maxEach, free) || free - bytes < toLeave) return TOO_MUCH_RUNNING;
    this.#add(key, owner, bytes);
    return () => this.#add(key, owner, -bytes);
  }

  #add(key: string, owner: string, bytes: number): void {
    const own = (this.#held.get(key) ?? 0) + bytes;
    if (own > 0) this.#held.set(key, own);
    else this.#held.delete(key);
    this.#free.all -= bytes;
    if (!isPrincipalOwner(owner)) this.#free.addresses -= bytes;
  }
}

function cancelsTask(message: Message): boolean {
  return isRequest(message) && message.method === 'tasks/cancel';
}
