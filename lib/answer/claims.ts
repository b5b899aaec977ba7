import type { ServerResponse } from 'node:http';
import { isClosed, onceClosed } from '../http/closing.js';
import type { Core } from '../registry/core.js';
import { type Log, type Records, StoreUnavailableError } from '../store/contract.js';
import { Claim } from './claim.js';
import { cutOff } from './disconnect.js';
import { GRACE_MS, instanceOf, nameOf, type Rules, type Stored, type Work } from './lease.js';
import { Upkeep } from './upkeep.js';
import type { Waiter } from './waiting-room.js';

export interface Answer {
  token: string;
  head: string;
  upload: string;
  body: Buffer | Log;
  /** It is still being written. */
  live: boolean;
  /** How long its work goes on with no reader, where that is not `ttlMs`. */
  unreadMs: number | undefined;
}

/** Why work neither runs nor has an answer to give. */
export type Obstacle =
  /** It is still running, and the duplicate can wait no longer. */
  | 'busy'
  /** The same id was used for another request. */
  | 'mismatch'
  /** It took effect, but its answer broke off or could not be kept. */
  | 'lost'
  | 'too-many'
  | 'full'
  | 'draining'
  | 'unavailable';

export type Finding =
  | { outcome: 'answered'; answer: Answer }
  /** It was stopped on purpose. `answer` is as much as there was, if it had begun. */
  | { outcome: 'stopped'; answer: Answer | undefined }
  | { outcome: Obstacle };

export type Admission = Finding | { outcome: 'claimed'; claim: Claim };

/** `rival` is the claim to wait for, or its token if it is on another instance. */
type Wait = { outcome: 'wait'; rival: Claim | string };

/** Decides which request runs a piece of work, and what the others get. */
export class Claims {
  readonly #upkeep: Upkeep;

  constructor(private readonly core: Core) {
    this.#upkeep = core.part(Upkeep);
  }

  /** Claims the work, or waits for the answer of whoever has, for as long as `client` stays. */
  async admit(work: Work, rules: Rules, client?: ServerResponse): Promise<Admission> {
    if (this.core.draining) return { outcome: 'draining' };
    try {
      const attempt = await this.#attempt(work, rules);
      if (attempt.outcome !== 'wait') return attempt;
      const again = (awaited?: Claim) => this.#attempt(work, rules, awaited);
      return await this.#wait(work, rules, client, attempt, again);
    } catch (error) {
      return unavailable(error);
    }
  }

  /** Waits for the answer of the lease with this token, as its reader, and never takes over. */
  async find(work: Work, rules: Rules, token: string, client: ServerResponse) {
    const look = async (): Promise<Finding | Wait | { outcome: 'gone' }> => {
      const record = await this.recordOf(rules.records, work.owner, work.id);
      if (record?.token !== token) return { outcome: 'gone' };
      return this.#judge(work, rules, record, this.#localClaim(work, token));
    };
    let leave;
    try {
      const found = await look();
      if (found.outcome !== 'wait') return found;
      leave = this.#countReader(work, token, rules.unreadMs ?? rules.ttlMs);
      return await this.#wait(work, rules, client, found, look);
    } catch (error) {
      return unavailable(error);
    } finally {
      leave?.();
    }
  }

  /** The work's record as it stands. That of a claim in this process needs no store. */
  async recordOf(records: Records, owner: string, id: string): Promise<Stored | undefined> {
    const local = this.#upkeep.claimOf(id);
    if (local?.lease.held) return local.record;
    const record = (await records.read(owner, id, this.core.now())) as Stored | undefined;
    return record && this.#checkHolder(records, owner, id, record);
  }

  /** Counts `res` as a reader of the answer until it closes, or says why it cannot be one. */
  follow(work: Work, rules: Rules, answer: Answer, res: ServerResponse) {
    if (Buffer.isBuffer(answer.body)) return undefined;
    const { room } = this.#upkeep;
    const { token, unreadMs = rules.ttlMs } = answer;
    const guest = { dismiss: () => cutOff(res) };
    const leave = answer.live ? room.enter(work, guest) : room.visit(guest);
    if (!leave) return this.#dismissal();
    onceClosed(res, leave);
    if (answer.live) onceClosed(res, this.#countReader(work, token, unreadMs));
    return undefined;
  }

  /** `awaited`: the duplicate was waiting for this claim, and gets its answer in any case. */
  async #attempt(work: Work, rules: Rules, awaited?: Claim): Promise<Admission | Wait> {
    const local = awaited ?? this.#upkeep.claimOf(work.id);
    if (local) {
      local.expireIfDue();
      const record = local.lease.held || awaited ? local.record : undefined;
      if (record) return this.#judge(work, rules, record, local);
      // Its record is on the way out of the store.
      await local.renew();
    }

    const taken = await this.#upkeep.take(work, rules);
    if (taken.outcome !== 'held') return taken;
    // A duplicate in this process may have won while the store was answering.
    const winner = this.#localClaim(work, taken.record.token);
    if (!winner) await this.#checkHolder(rules.records, work.owner, work.id, taken.record);
    return this.#judge(work, rules, winner?.record ?? taken.record, winner);
  }

  /**
   * A holder with no pulse is dead, or has not reached the store since an outage. One that has missed
   * a renewal has finished, and a failover has lost its last write. Either way the record is set to
   * expire, which a renewal would undo.
   */
  async #checkHolder(records: Records, owner: string, id: string, record: Stored) {
    if (record.state !== 'running' || record.doubted || !this.core.store.shared) return record;
    const round = await this.#upkeep.pulse.roundOf(instanceOf(record.token));
    if (round !== undefined && round <= (record.round ?? 0) + 1) return record;
    const when = { field: 'state', is: 'running' };
    const change = { when, set: { doubted: 1 }, ttlMs: GRACE_MS, pinned: true };
    const written = await records.write(owner, id, change, this.core.now());
    return written.outcome === 'full' ? record : (written.fields as Stored | undefined);
  }

  /** What a duplicate gets, whether the record is the store's or that of a `local` claim. */
  async #judge(work: Work, rules: Rules, record: Stored, local?: Claim): Promise<Finding | Wait> {
    const { token } = record;
    const wait = { outcome: 'wait', rival: local ?? token } as const;
    if (record.request !== work.request) return { outcome: 'mismatch' };
    if (record.state === 'running') return wait;
    if (record.state === 'lost') return { outcome: 'lost' };
    const { head, upload, unreadMs } = record;
    const answerOf = (body: Buffer | Log, live = false) =>
      head === undefined || upload === undefined
        ? undefined
        : { token, head, upload, body, live, unreadMs };
    if ('body' in record) return { outcome: 'answered', answer: answerOf(record.body)! };

    const { store, now } = this.core;
    const log = record.log === undefined ? undefined : store.logs.at(work.owner, record.log, now);
    if (record.state === 'stopped') return { outcome: 'stopped', answer: log && answerOf(log) };
    if (!log) return { outcome: 'lost' };
    const state = (await log.read(Infinity))?.state ?? 'broken';
    if (state === 'open' || (state === 'ended' && record.state === 'done')) {
      const answer = answerOf(log, record.state === 'accepted');
      return answer ? { outcome: 'answered', answer } : wait;
    }

    // The log has moved on since the record was read. Work that was released takes its log with it
    // and may run again, and work that was stopped ends its log though the answer is not whole.
    const current = local ? local.record : await rules.records.read(work.owner, work.id, now());
    if (current?.token !== token) return wait;
    if (current.state !== record.state) return this.#judge(work, rules, current as Stored, local);
    const answer = state === 'ended' && answerOf(log);
    return answer ? { outcome: 'answered', answer } : { outcome: 'lost' };
  }

  async #wait<Result extends { outcome: string }>(
    work: Work,
    { waitMs }: Rules,
    client: ServerResponse | undefined,
    { rival }: Wait,
    again: (awaited?: Claim) => Promise<Result | Wait>,
  ): Promise<Exclude<Result, Wait> | { outcome: Obstacle }> {
    const untilDecided = async (waiter: Waiter) => {
      if (client && isClosed(client)) return undefined;
      // A claim in this process may have moved on since it was judged.
      if (rival instanceof Claim) waiter.wake();
      while (await waiter.sleep(typeof rival === 'string' ? nameOf(rival) : undefined)) {
        const attempt = await again(rival instanceof Claim && rival.record ? rival : undefined);
        if (!('rival' in attempt)) return attempt as Exclude<Result, Wait>;
        rival = attempt.rival;
      }
      return undefined;
    };
    const decided = await this.#upkeep.room.admit(work, waitMs, client, untilDecided);
    return decided ?? { outcome: this.#dismissal() };
  }

  #dismissal(): 'draining' | 'busy' {
    return this.core.draining ? 'draining' : 'busy';
  }

  #localClaim({ id }: Work, token: string): Claim | undefined {
    const claim = this.#upkeep.claimOf(id);
    return claim?.lease.token === token ? claim : undefined;
  }

  /** Keeps the work from being given up as unread, until the returned function is called. */
  #countReader(work: Work, token: string, unreadMs: number): () => void {
    const claim = this.#localClaim(work, token);
    if (claim) return claim.addReader();
    const { store } = this.core;
    const report = () => void store.publish(nameOf(token), 'reading').catch(() => {});
    const timer = setInterval(report, Math.min(unreadMs / 4, 60_000)).unref();
    report();
    return () => {
      clearInterval(timer);
      report();
    };
  }
}

function unavailable(error: unknown): { outcome: 'unavailable' } {
  if (error instanceof StoreUnavailableError) return { outcome: 'unavailable' };
  throw error;
}
