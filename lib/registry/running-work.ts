import { getHeapStatistics } from 'node:v8';
import type { Request } from 'express';
import { isPrincipalOwner } from '../store/owner.js';
import { Crowd } from './crowd.js';
import { Warnings } from './warnings.js';

/** In a heap of 256 MB, this fits beside a full memory store and the parsing of the largest body. */
const MIN_DEFAULT_BYTES = 44 * 2 ** 20;
/**
 * What an owner's first request of a kind, and a later one, has to leave free of the whole room.
 * That is waived for an owner that then holds little: a part of what is free, or `LITTLE_BYTES`.
 */
const TERMS = {
  first: { leavesFree: 1 / 10, little: 1 / 4 },
  later: { leavesFree: 1 / 4, little: 1 / 16 },
};
const LITTLE_BYTES = 128 * 1024;
/** Addresses cost nothing to invent, so together they cannot take what principals need. */
const FOR_ADDRESSES = 4 / 5;

/** An owner's kinds of work are counted apart, so that no kind shuts out another. */
export type WorkKind = 'body' | 'claim' | 'duplicate' | 'call' | 'heavy call' | 'cancel';

/** A response that only listens, and whose client can open it again. */
export interface IdleStream {
  hangUp(): unknown;
}

/**
 * Bounds the heap that open requests hold, over all the parts. Work is refused if its owner would
 * then hold more than was still free, so those who hold much stop while there is room for the rest.
 * Idle streams have whatever the work leaves, and are closed when it needs more.
 */
export class RunningWork {
  readonly #held: Partial<Record<WorkKind, Map<string, number>>> = {};
  readonly #free: { all: number; addresses: number };
  readonly #warnings = new Warnings();
  readonly #streams = new Crowd<IdleStream>();

  constructor(private readonly maxBytes: number) {
    this.#free = { all: maxBytes, addresses: Math.floor(maxBytes * FOR_ADDRESSES) };
  }

  /** Returns the function that gives the room back, or undefined if there is none. */
  take(kind: WorkKind, owner: string, wanted: number): (() => void) | undefined {
    // The heaviest request that may be read can run, but with no other of its kind and owner.
    const bytes = Math.ceil(Math.min(wanted, this.maxBytes / 2));
    const holdings = (this.#held[kind] ??= new Map());
    if (!this.#fits(owner, holdings.get(owner) ?? 0, bytes)) return undefined;

    this.#add(holdings, owner, bytes);
    this.#closeStreamsThatDoNotFit();
    let taken = true;
    return () => {
      if (taken) this.#add(holdings, owner, -bytes);
      taken = false;
    };
  }

  /** Counts the stream as its owner's newest. That may close any stream, this one included. */
  addStream(stream: IdleStream, owner: string, bytes: number, rank?: { losesLast: boolean }): void {
    this.#streams.add(stream, owner, bytes, rank);
    this.#closeStreamsThatDoNotFit();
  }

  removeStream(stream: IdleStream): void {
    this.#streams.delete(stream);
  }

  #fits(owner: string, held: number, bytes: number): boolean {
    const { all, addresses } = this.#free;
    const free = isPrincipalOwner(owner) ? all : Math.min(all, addresses);
    if (held + bytes > free) return false;
    const { leavesFree, little } = TERMS[held > 0 ? 'later' : 'first'];
    if (held + bytes <= Math.max(LITTLE_BYTES, little * free)) return true;
    return free - bytes >= leavesFree * this.maxBytes;
  }

  #closeStreamsThatDoNotFit(): void {
    while (this.#streams.bytes > this.#free.all) {
      this.#warnings.warn('streams_closed', 'Idle streams are being closed (see maxRunningBytes).');
      this.#streams.evict().hangUp();
    }
  }

  #add(holdings: Map<string, number>, owner: string, bytes: number): void {
    const held = (holdings.get(owner) ?? 0) + bytes;
    if (held > 0) holdings.set(owner, held);
    else holdings.delete(owner);
    this.#free.all -= bytes;
    if (!isPrincipalOwner(owner)) this.#free.addresses -= bytes;
  }
}

/** Every registry that sets no size draws on this one, since they all share one heap. */
export const defaultRunningWork = new RunningWork(
  Math.max(MIN_DEFAULT_BYTES, Math.floor(getHeapStatistics().heap_size_limit / 6)),
);

/** What a request's head adds to the heap, beside what every request takes. */
export function headerBytesOf(req: Request | undefined): number {
  // Some serverless adapters put a number among them.
  return req
    ? req.rawHeaders.reduce((sum, text) => sum + String(text).length, req.originalUrl.length)
    : 0;
}
