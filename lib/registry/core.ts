import { randomUUID } from 'node:crypto';
import type { Awaitable } from '../awaitable.js';
import type { Records, Store, Subscription, Usage } from '../store/contract.js';
import { AnnouncedCalls } from './announced-calls.js';
import { type Callers, createCallers, type Identify } from './caller.js';
import { Decisions } from './decisions.js';
import type { HarnessSessionState } from './harness-state.js';
import { createWarn } from './warnings.js';

const MAX_IDEMPOTENCY_BYTES = 128 * 2 ** 20;
const MAX_HARNESS_SESSIONS = 50_000;
const ENDED_CHANNEL = 'session-ended';

export interface Snapshot {
  idempotency: Usage;
  flood: Usage;
  harness: Usage & { sessions: HarnessSessionState[] };
  /** `entries` are the sessions that can be served or rebuilt; `live` ones hold a server. */
  mcp: Usage & { live: number };
}

/** How the registry reaches the state that a part keeps in this process. */
export interface Part {
  /** For the two routers: whether this one checks bearer tokens itself. */
  verifiesTokens?: boolean;
  /** Called on every instance, after the session's records have left the store. */
  endSession?(owner: string, session: string): Awaitable<void>;
  /** Adds the part's own figures. */
  report?(snapshot: Snapshot): Awaitable<void>;
  reset?(): Awaitable<void>;
  close?(): Awaitable<void>;
}

/** The side of a registry that the parts see. */
export class Core {
  /** Tells this registry's published messages from those of other instances. */
  readonly instanceId = randomUUID();
  readonly warn = createWarn();
  readonly parts = new Set<Part>();
  readonly callers: Callers;
  readonly decisions: Decisions;
  readonly announcedCalls: AnnouncedCalls;
  readonly idempotencyRecords: Records;
  readonly harnessRecords: Records;
  readonly #serials = new Map<string, number>();
  #ended: Subscription | undefined;

  constructor(
    readonly store: Store,
    readonly now: () => number,
    identify: Identify | undefined,
  ) {
    this.callers = createCallers(identify, this.warn);
    this.decisions = new Decisions(now, this.warn);
    this.announcedCalls = new AnnouncedCalls(store, now);
    this.idempotencyRecords = store.records('idempotency', { maxBytes: MAX_IDEMPOTENCY_BYTES });
    this.harnessRecords = store.records('harness', { maxEntries: MAX_HARNESS_SESSIONS });
  }

  /** `flood-1`, `flood-2`, …: unique here, and the same in each instance of one app. */
  nextName(kind: string): string {
    const serial = (this.#serials.get(kind) ?? 0) + 1;
    this.#serials.set(kind, serial);
    return `${kind}-${serial}`;
  }

  attach(part: Part): void {
    this.parts.add(part);
    if (part.endSession) this.#ended ??= this.#hearOtherInstances();
    const verifying = new Set([...this.parts].map(({ verifiesTokens }) => verifiesTokens));
    if (verifying.has(true) && verifying.has(false)) {
      this.warn(
        'verify_token_mismatch',
        'Only some routers of this registry have verifyToken, so they may see one caller as two. ' +
          'Pass the same verifyToken to harnessGuard and mcpSessionRouter.',
      );
    }
  }

  async eachPart(visit: (part: Part) => Awaitable<void>): Promise<void> {
    await Promise.all([...this.parts].map(async (part) => visit(part)));
  }

  /** Ends the session in the parts of this instance, even with the store down, and of all others. */
  async endSession(owner: string, session: string): Promise<void> {
    try {
      await this.store.dropSession(owner, session);
      await this.store.publish(ENDED_CHANNEL, JSON.stringify([this.instanceId, owner, session]));
    } finally {
      await this.eachPart((part) => part.endSession?.(owner, session));
    }
  }

  async close(): Promise<void> {
    try {
      await this.eachPart((part) => part.close?.());
    } finally {
      this.#ended?.cancel();
      await this.store.close();
    }
  }

  #hearOtherInstances(): Subscription {
    return this.store.subscribe(ENDED_CHANNEL, (message) => {
      const [sender, owner, session] = JSON.parse(message) as [string, string, string];
      if (sender === this.instanceId) return;
      this.eachPart((part) => part.endSession?.(owner, session)).catch((error: unknown) =>
        this.warn('end_session_failed', `A session could not be ended here: ${String(error)}`),
      );
    });
  }
}
