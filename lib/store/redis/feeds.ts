import { type LogPage, type LogTerms, type LogWriter, PAGE_BYTES } from '../contract.js';
import { Events, MAX_BURST_BYTES } from '../memory/log-content.js';
import { BYTES_PER_LOG } from '../memory/logs.js';
import { isDropped } from '../owner.js';
import { warn } from '../warning.js';
import { newVersion } from './encoding.js';
import type { Link } from './link.js';
import type { LogName, LogSender, Piece } from './log-sender.js';
import { MAX_OUTAGE_MS } from './lua/logs.js';

const RETRY_MS = 250;

/** It is met once Redis has the events up to that cursor, and the log is in that state. */
interface Goal {
  upTo: number;
  state: LogPage['state'];
}

/** What this instance has yet to write to one feed. It exists only while there is some. */
interface Queue {
  readonly name: LogName;
  terms: LogTerms;
  readonly events: Events;
  /** The cursor in `events` up to which they have been put into pieces. */
  taken: number;
  /** How many events found no room in any queue. The next piece shows them as a gap. */
  lost: number;
  /** The state that the log is to have after these events. */
  state: LogPage['state'];
  /** Stays the same until Redis has answered for it, so that Redis knows a repeat. */
  piece: Piece | undefined;
  flushes: (Goal & { resolve: () => void; reject: (error: unknown) => void })[];
  /** What it counts against the room for all queues. */
  weight: number;
  answeredAt: number;
  sending: boolean;
}

/** Writes to feeds. All writers of one feed in this process share a queue, and so an order. */
export class Feeds {
  readonly #queues = new Map<string, Queue>();
  readonly #retrying = new Set<Queue>();
  #pieces = 0;
  #weight = 0;
  #hasWarnedOfLoss = false;

  constructor(
    private readonly link: Link,
    private readonly sender: LogSender,
    private readonly maxBytes: number,
  ) {}

  open(name: LogName, terms: LogTerms): LogWriter {
    let lost = 0;
    /** An event that has just found no queue. If the end follows at once, it is the last one. */
    let newest: Buffer | undefined;
    const queueWithin = (room: number) => {
      const queue = this.#queueOf(name, terms, room);
      if (!queue) return undefined;
      if (newest && queue.state === 'open') {
        this.#append(queue, newest);
        lost -= 1;
      }
      queue.lost += lost;
      [lost, newest] = [0, undefined];
      return queue;
    };
    const flush = async (state: LogPage['state']) => {
      // An end is small, and readers would wait for ever without it, so it has room of its own.
      const queue = queueWithin(this.maxBytes * (state === 'open' ? 1 : 2));
      if (!queue) throw this.link.servers.full('too much is waiting to be written (maxLogBytes)');
      if (queue.state === 'open') queue.state = state;
      await this.#flush(queue);
    };
    return {
      broken: false,
      append: (chunk) => {
        const queue = queueWithin(this.maxBytes);
        if (queue?.state === 'open') this.#append(queue, chunk);
        if (queue) return;
        lost += 1;
        newest = Buffer.from(chunk);
        // Kept for longer, it could follow another writer's later events, or outlast a deletion.
        queueMicrotask(() => (newest = undefined));
      },
      flush: () => flush('open'),
      end: () => flush('ended'),
      abort: () => flush('broken'),
    };
  }

  async flush(): Promise<void> {
    await Promise.allSettled(Array.from(this.#queues.values(), (queue) => this.#flush(queue)));
  }

  /** Forgets what waits for a log that is being deleted, which would otherwise begin it again. */
  discard(id: string): void {
    const queue = this.#queues.get(id);
    if (!queue) return;
    this.#queues.delete(id);
    this.#weight -= queue.weight;
    for (const { resolve } of queue.flushes.splice(0)) resolve();
  }

  clear(): void {
    for (const id of this.#queues.keys()) this.discard(id);
  }

  dropSession(owner: string, session: string | undefined, tenant: string | undefined): void {
    for (const { name, terms } of this.#queues.values()) {
      const held = { owner: name.owner, session: terms.session, tenant: terms.tenant };
      if (isDropped(held, { owner, session, tenant })) this.discard(name.id);
    }
  }

  #queueOf(name: LogName, terms: LogTerms, room: number): Queue | undefined {
    let queue = this.#queues.get(name.id);
    if (queue) return Object.assign(queue, { terms });
    if (this.#weight > room) return undefined;
    queue = {
      name,
      terms,
      events: new Events(),
      taken: 0,
      lost: 0,
      state: 'open',
      piece: undefined,
      flushes: [],
      weight: 0,
      answeredAt: performance.now(),
      sending: false,
    };
    this.#queues.set(name.id, queue);
    this.#weigh(queue);
    void this.#send(queue);
    return queue;
  }

  /** Past its bounds a queue loses its oldest, which readers see as a trim of the log. */
  #append(queue: Queue, chunk: string | Uint8Array): void {
    const { events, terms } = queue;
    events.append(chunk);
    // A queue may grow until all of them fill half of the room. Past that it gets one page, so that
    // a quiet stream still finds some.
    const free = this.maxBytes - this.#weight + queue.weight;
    const room = Math.max(free - this.maxBytes / 2, Math.min(free, PAGE_BYTES));
    events.trim(Math.min(terms.maxBytes + MAX_BURST_BYTES, room));
    this.#weigh(queue);
  }

  #flush(queue: Queue): Promise<void> {
    void this.#send(queue);
    return new Promise((resolve, reject) => {
      queue.flushes.push({ upTo: queue.events.last, state: queue.state, resolve, reject });
    });
  }

  async #send(queue: Queue): Promise<void> {
    if (queue.sending) return;
    queue.sending = true;
    // Events that are appended together travel together.
    await Promise.resolve();
    try {
      while (this.#isCurrent(queue)) await this.#sendPiece(queue);
    } catch (error) {
      for (const { reject } of queue.flushes.splice(0)) reject(error);
      const hopeless = this.link.closed || performance.now() - queue.answeredAt > MAX_OUTAGE_MS;
      if (!hopeless) this.#retryLater(queue);
      else if (this.#isCurrent(queue)) this.#giveUp(queue);
    }
    queue.sending = false;
  }

  #giveUp({ name, events }: Queue): void {
    this.discard(name.id);
    if (events.last === 0 || this.#hasWarnedOfLoss) return;
    this.#hasWarnedOfLoss = true;
    const cause = this.link.closed ? 'the registry has closed' : 'Redis has been away for too long';
    warn('store_unavailable', `Events that were sent to a stream are lost, since ${cause}.`);
  }

  async #sendPiece(queue: Queue): Promise<void> {
    const piece = (queue.piece ??= this.#takePiece(queue));
    await this.sender.send(queue.name, queue.terms, piece);
    if (!this.#isCurrent(queue)) return;
    queue.piece = undefined;
    queue.answeredAt = performance.now();
    queue.events.trim(0, queue.taken);
    this.#weigh(queue);
    const stored = ({ upTo, state }: Goal) =>
      upTo <= queue.taken && (state === 'open' || state === piece.state);
    while (queue.flushes[0] && stored(queue.flushes[0])) queue.flushes.shift()!.resolve();
    const finished = stored({ upTo: queue.events.last, state: queue.state }) && queue.lost === 0;
    if (finished) this.discard(queue.name.id);
  }

  #takePiece(queue: Queue): Piece {
    const { events } = queue;
    const from = Math.max(queue.taken, events.first);
    const skipped = from - queue.taken + queue.lost;
    queue.lost = 0;
    const { chunks, next } = events.read(from);
    queue.taken = next;
    const state = next === events.last ? queue.state : 'open';
    return { epoch: newVersion(), chunks, state, skipped, position: ++this.#pieces };
  }

  #retryLater(queue: Queue): void {
    if (this.#retrying.size === 0) setTimeout(() => this.#retry(), RETRY_MS).unref();
    this.#retrying.add(queue);
  }

  #retry(): void {
    for (const queue of this.#retrying) void this.#send(queue);
    this.#retrying.clear();
  }

  #weigh(queue: Queue): void {
    const weight = BYTES_PER_LOG + queue.events.size;
    this.#weight += weight - queue.weight;
    queue.weight = weight;
  }

  #isCurrent(queue: Queue): boolean {
    return this.#queues.get(queue.name.id) === queue;
  }
}
