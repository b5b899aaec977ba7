import type { NextFunction, Request, Response } from 'express';
import { bodyOf, holdBody, peekAt, withFiles } from '../answer/body.js';
import type { Claim } from '../answer/claim.js';
import { Claims } from '../answer/claims.js';
import { fingerprint, splitUrl } from '../answer/fingerprint.js';
import { workOf } from '../answer/lease.js';
import { Recorder } from '../answer/recorder.js';
import { isAnswerable, replay, sendRefusal } from '../answer/replay.js';
import { isClosed } from '../http/closing.js';
import { closeConnectionAfter, sendJson } from '../http/respond.js';
import { Refusal, SHUTTING_DOWN } from '../refusal.js';
import { stoppedRequests } from '../registry/budget.js';
import { type Caller, scopeOf } from '../registry/caller.js';
import { callerOf, Entrant, type Prompt } from './entrant.js';
import { Line, type Place } from './line.js';
import type { TurnSettings } from './options.js';
import {
  REFUSAL_BY_OUTCOME,
  QUERY_INVALID,
  refusalFor,
  report,
  SESSION_MISSING,
  STOPPED,
} from './refusals.js';
import { TurnResponse } from './response.js';
import { readTicket, settledTicket, type Ticket, withTickets } from './ticket.js';
import type { Turn } from './turn.js';
import { Turns } from './turns.js';

/** One request to start, resume or stop a turn. */
export class TurnRequest {
  #caller!: Caller;

  constructor(
    private readonly settings: TurnSettings,
    private readonly req: Request,
    private readonly res: Response,
  ) {}

  async start(next: NextFunction): Promise<void> {
    const { settings, req, res } = this;
    if (bodyOf(req).state === 'unread') next = holdBody(req, res, next);
    // Behind `idempotencyKey`, the key's claim holds the answer, and that guard serves duplicates.
    const keyed = Recorder.of(res);
    const left = new AbortController();
    const onLeft = () => left.abort();
    if (keyed) keyed.onClientGone = onLeft;
    else res.on('close', onLeft);
    if (keyed ? keyed.client !== 'present' : isClosed(res)) onLeft();

    const caller = (this.#caller = await callerOf(settings, req));
    if (caller.session === undefined) return this.#refuse(SESSION_MISSING);
    const request = keyed ? undefined : await this.#fingerprint();
    const tried = new Set<string>();
    const answer = keyed?.claim ?? 'own';
    const prompt: Prompt = { caller, answer, request, tried, left: left.signal, req };
    for (;;) {
      const entry = await new Entrant(settings, prompt).decide();
      if (entry.outcome === 'refused') return this.#refuse(entry.refusal);
      if (entry.outcome === 'begun') {
        res.off('close', onLeft);
        return this.#run(entry.turn, entry.answer!, next);
      }
      if ((await this.#read(entry.ticket, entry.finished ? 'missed' : 'joined')) !== 'none') return;
      tried.add(entry.ticket.id);
    }
  }

  async resume(): Promise<void> {
    const { settings, res } = this;
    res.setHeader('Cache-Control', 'no-store');
    const query = await this.#identify();
    if (query instanceof Refusal) return this.#refuse(query);
    if (settings.core.draining) return this.#refuse(SHUTTING_DOWN);
    const ticket = await this.#find(query.id).catch(refusalFor);
    if (ticket instanceof Refusal) return this.#refuse(ticket);
    if (ticket && (await this.#read(ticket, 'resumed', query.offset)) !== 'none') return;
    if (isAnswerable(res)) res.status(204).end();
  }

  async stop(): Promise<void> {
    const { settings, res } = this;
    const query = await this.#identify();
    if (query instanceof Refusal) return this.#refuse(query);
    const stopped = await this.#stop(query.id).catch(refusalFor);
    if (stopped instanceof Refusal) return this.#refuse(stopped);
    if (settings.core.draining) closeConnectionAfter(res);
    if (isAnswerable(res)) sendJson(res, 200, JSON.stringify({ stopped }));
  }

  /** Undefined for a request that never joins another. */
  async #fingerprint(): Promise<string | undefined> {
    const { settings, req, res } = this;
    let body = bodyOf(req);
    const key = req.headers['idempotency-key'];
    const keyed = key ?? (body.value as { idempotencyKey?: unknown } | undefined)?.idempotencyKey;
    // In a queue, the same words twice are two prompts.
    if (settings.onBusy === 'queue' && !keyed) return undefined;
    if (body.state === 'unread') body = await peekAt(req, res);
    if (body.state === 'form') body = await withFiles(req);
    const context = [req.method, splitUrl(req.originalUrl), key];
    if (body.state === 'known') return fingerprint([context, body.extra], body.value);
    return body.state === 'unread' && body.bytes ? fingerprint(context, body.bytes) : undefined;
  }

  async #run(turn: Turn, claim: Claim, next: NextFunction): Promise<void> {
    const { settings, req, res } = this;
    const keyed = Recorder.of(res);
    // A time-out has answered already, or the body was lost with its client.
    const spoiled = res.headersSent || (isClosed(res) && req.readableAborted);
    const { shared } = settings.core.store;
    const options = { remember: () => true, cancelOnDisconnect: false, shared, upload: undefined };
    const recorder = spoiled ? undefined : (keyed ?? new Recorder(res, claim, options));
    if (!recorder || recorder.client === 'seen') {
      await turn.end('failed');
      return claim.release();
    }
    if (settings.core.draining) recorder.onDrain();
    claim.lease.logSession = turn.caller.session;
    req.turn = { id: turn.id, signal: turn.signal };
    new TurnResponse(turn, res, recorder).watch();
    if (!turn.stopped) next();
  }

  /** Sends the turn's answer, or why it cannot be sent, unless there is none. */
  async #read({ id, answer: name }: Ticket, how: 'joined' | 'missed' | 'resumed', offset = 0) {
    if (!name) return 'none';
    const { settings, req, res } = this;
    const { core, records } = settings;
    const caller = this.#caller;
    const work = workOf(caller, req, name.id, name.request);
    const rules = name.keyed ? { ...settings, records: core.idempotencyRecords } : settings;
    const claims = core.part(Claims);
    const found = await claims.find(work, rules, name.token, res);
    if (!isAnswerable(res)) return;
    if (found.outcome === 'gone' || (found.outcome === 'lost' && how === 'missed')) return 'none';

    const stopped = found.outcome === 'stopped';
    if (!('answer' in found)) return this.#refuse(REFUSAL_BY_OUTCOME[found.outcome]);
    const { answer } = found;
    if (!answer || (stopped && how !== 'resumed')) return this.#refuse(STOPPED);
    const obstacle = claims.follow(work, rules, answer, res);
    if (obstacle) return this.#refuse(REFUSAL_BY_OUTCOME[obstacle]);

    const code = how === 'resumed' ? 'turn_resumed' : 'turn_joined';
    report(settings, { action: 'replay', code, turn: id }, caller, req);
    if (stopped) res.setHeader('Turn-Stopped', 'true');
    // Once a client has all of the answer, the same words are a new prompt.
    const beforeEnd = async () => {
      const when = { field: 'id', is: id };
      if (!name.missedKey || req.method === 'HEAD') return;
      await records.delete(caller.owner, name.missedKey, core.now(), when).catch(() => {});
    };
    await replay(res, answer, {
      offset,
      beforeEnd,
      onHead: () => how === 'resumed' && uncache(res),
    });
  }

  async #identify(): Promise<{ id: string | undefined; offset: number } | Refusal> {
    const { settings, req } = this;
    const query = new URLSearchParams(splitUrl(req.originalUrl)[1]);
    const [id, ...moreIds] = query.getAll('turn').map((each) => each.trim().toLowerCase());
    const [offset = '0', ...moreOffsets] = query.getAll('offset').map((each) => each.trim());
    // A turn's id needs only its owner, so its route may have no session for the app to find.
    const byId = id !== undefined;
    this.#caller = byId ? settings.core.callers.callerOf(req) : await callerOf(settings, req);
    const ambiguous = moreIds.length + moreOffsets.length > 0;
    if (ambiguous || id === '' || !/^\d{1,15}$/.test(offset)) return QUERY_INVALID;
    if (!byId && this.#caller.session === undefined) return SESSION_MISSING;
    return { id, offset: Number(offset) };
  }

  /** The turn with this id, or else the one that runs in the caller's session. */
  async #find(id: string | undefined): Promise<Ticket | undefined> {
    const { settings } = this;
    const caller = this.#caller;
    if (id !== undefined) return settledTicket(settings, caller.owner, id);
    const places = (await new Line(settings, caller).read()).filter((each) => this.#reaches(each));
    const live = await withTickets(settings, caller.owner, places);
    // Where each prompt interrupts, all but the latest are being stopped.
    return live.at(settings.onBusy === 'interrupt' ? -1 : 0)?.ticket;
  }

  async #stop(given: string | undefined): Promise<boolean> {
    const { settings, res } = this;
    const { owner } = this.#caller;
    const turns = settings.core.part(Turns);
    const ticket = await this.#find(given).catch((error: unknown) => {
      // A turn on this instance can be stopped with the store down.
      const { key } = new Line(settings, this.#caller);
      const own = turns
        .running()
        .find(({ line, place }) => line.key === key && this.#reaches(place));
      if (!own || given !== undefined) throw error;
      return readTicket(settings, owner, own.id);
    });
    if (ticket?.state !== 'running') return false;
    const left = new AbortController();
    res.once('close', () => left.abort());
    await turns.stop(settings, owner, ticket.id, 'stopped', left.signal);
    return true;
  }

  /** A turn that `run` began with no word of a tenant is in all of them. */
  #reaches({ scope, everywhere }: Place): boolean {
    return scope === scopeOf(this.#caller) || (everywhere && scope === '');
  }

  #refuse(refusal: Refusal): void {
    const { settings, req, res } = this;
    // It describes the moment, so `idempotencyKey` must not remember it.
    stoppedRequests.add(req);
    if (!isAnswerable(res)) return void Recorder.of(res)?.claim.release();
    report(settings, { action: 'refuse', code: refusal.code }, this.#caller, req);
    sendRefusal(res, refusal);
  }
}

/** The same URL gives another turn each time. `no-transform` keeps proxies from buffering it. */
function uncache(res: Response): void {
  const verbatim = /no-transform/i.test(String(res.getHeader('cache-control')));
  res.setHeader('Cache-Control', verbatim ? 'no-store, no-transform' : 'no-store');
  for (const name of ['ETag', 'Last-Modified', 'Expires']) res.removeHeader(name);
}
