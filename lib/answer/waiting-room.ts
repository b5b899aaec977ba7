import type { EventEmitter } from 'node:events';
import type { Core } from '../registry/core.js';
import { Quota } from '../registry/quota.js';
import type { Subscription } from '../store/contract.js';
import type { Work } from './lease.js';

const MAX_PER_WORK = 256;
/** What a request that waits or follows takes on the heap, as measured. */
const BYTES_PER_GUEST = 13 * 1024;
/** Another instance is polled too, since one that was killed announces nothing. */
const FIRST_POLL_MS = 10;
const SLOWEST_POLL_MS = 500;

/** One request that waits for something to change, in this process or on another instance. */
export class Waiter {
  /** `woken`: something changed while it was not asleep. */
  #state: 'idle' | 'woken' | 'dismissed' = 'idle';
  #resume: (() => void) | undefined;
  #channel: { name: string; heard: Subscription; pollMs: number } | undefined;

  constructor(private readonly core: Core) {}

  readonly wake = (): void => {
    if (this.#state === 'idle') this.#state = 'woken';
    this.#resume?.();
  };

  readonly dismiss = (): void => {
    this.#state = 'dismissed';
    this.#channel?.heard.cancel();
    this.#resume?.();
  };

  /** Resolves to false once dismissed. A change elsewhere is announced on `channel`. */
  async sleep(channel?: string): Promise<boolean> {
    if (this.#state === 'idle') {
      const poll = channel === undefined ? undefined : setTimeout(this.wake, this.#hear(channel));
      await new Promise<void>((resolve) => (this.#resume = resolve));
      clearTimeout(poll);
    }
    if (this.#state === 'dismissed') return false;
    this.#state = 'idle';
    return true;
  }

  /** Returns the time until the next poll. */
  #hear(name: string): number {
    if (this.#channel?.name === name) {
      return (this.#channel.pollMs = Math.min(2 * this.#channel.pollMs, SLOWEST_POLL_MS));
    }
    this.#channel?.heard.cancel();
    const heard = this.core.store.subscribe(name, this.wake);
    this.#channel = { name, heard, pollMs: FIRST_POLL_MS };
    return FIRST_POLL_MS;
  }
}

interface Guest {
  /** The work has moved on. */
  wake?(): void;
  /** The registry is closing. */
  dismiss(): void;
}

/** Bounds the requests that wait for an answer or follow one, and wakes them. */
export class WaitingRoom {
  readonly #byId = new Map<string, Set<Guest>>();
  readonly #replays = new Set<Guest>();
  readonly #quota = new Quota({ each: 2000, total: 10_000 });

  constructor(private readonly core: Core) {}

  /** Returns the way to leave, or undefined if there is no room. */
  enter({ id, budgetOwner, headerBytes }: Work, guest: Guest): (() => void) | undefined {
    const guests = this.#byId.get(id) ?? new Set();
    const open = !this.core.draining && guests.size < MAX_PER_WORK;
    const uncount = open && this.#quota.take(budgetOwner);
    if (!uncount) return undefined;
    const giveBack = this.core.running.take(
      'duplicate',
      budgetOwner,
      BYTES_PER_GUEST + headerBytes,
    );
    if (!giveBack) {
      uncount();
      return undefined;
    }
    this.#byId.set(id, guests.add(guest));
    return () => {
      uncount();
      giveBack();
      if (guests.delete(guest) && guests.size === 0) this.#byId.delete(id);
    };
  }

  /** The reader of a finished answer needs no room, but has to go before the store does. */
  visit(guest: Guest): (() => void) | undefined {
    if (this.core.draining) return undefined;
    this.#replays.add(guest);
    return () => void this.#replays.delete(guest);
  }

  /** Runs `wait` with a waiter that is dismissed after `waitMs`, or when `client` emits `close`. */
  async admit<Result>(
    work: Work,
    waitMs: number,
    client: EventEmitter | undefined,
    wait: (waiter: Waiter) => Promise<Result>,
  ): Promise<Result | undefined> {
    const waiter = new Waiter(this.core);
    const leave = this.enter(work, waiter);
    if (!leave) return undefined;
    const deadline = waitMs < Infinity ? setTimeout(waiter.dismiss, waitMs) : undefined;
    client?.once('close', waiter.dismiss);
    try {
      return await wait(waiter);
    } finally {
      leave();
      waiter.dismiss();
      clearTimeout(deadline);
      client?.off('close', waiter.dismiss);
    }
  }

  wake(id: string): void {
    this.#byId.get(id)?.forEach((guest) => guest.wake?.());
  }

  dismissAll(): void {
    for (const guests of [...this.#byId.values(), this.#replays]) {
      for (const guest of guests) guest.dismiss();
    }
  }
}
