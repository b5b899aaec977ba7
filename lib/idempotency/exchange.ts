import type { NextFunction, Request, Response } from 'express';
import { andThen, type Awaitable } from '../awaitable.js';
import { sendProblem } from '../http/respond.js';
import { isLocal } from '../registry/address.js';
import { stoppedRequests } from '../registry/budget.js';
import type { Caller } from '../registry/caller.js';
import { ANONYMOUS } from '../registry/credentials.js';
import type { Claim } from './claim.js';
import { reportRefusal, reportReplay } from './events.js';
import { fingerprint } from './fingerprint.js';
import type { Admission, Ledger } from './ledger.js';
import type { IdempotencySettings } from './options.js';
import { type Refusal, refusal } from './refusals.js';
import type { Body } from './request/body.js';
import { Upload } from './request/upload.js';
import { splitUrl } from './request/url.js';
import { Recorder } from './response/recorder.js';
import { follow, replay } from './response/replay.js';
import { writeOf } from './write.js';

type Duplicate = Extract<Admission, { outcome: 'replay' | 'follow' }>;

/** One request that has or needs a key, from its admission to its answer. */
export class Exchange {
  readonly #caller: Caller;
  #upload: Upload | undefined;

  constructor(
    private readonly settings: IdempotencySettings,
    private readonly ledger: Ledger,
    private readonly req: Request,
    private readonly res: Response,
  ) {
    this.#caller = settings.core.callers.callerOf(req);
  }

  serve(key: string, body: Body, next: NextFunction): Awaitable<void> {
    const { settings, req, res } = this;
    if (body.state === 'consumed') return this.refuse(refusal('idempotency_body_consumed'));
    const [path, query] = splitUrl(req.originalUrl);
    const context = body.state === 'known' ? [query, body.extra] : query;
    const request = fingerprint(context, body.value, settings.bodyField);
    if (request === undefined) return this.refuse(refusal('idempotency_body_too_deep'));
    if (body.state === 'unread') this.#upload = new Upload(req);
    this.#warnIfAnonymous();

    const write = writeOf(this.#caller, `${req.method} ${path}`, key, request);
    return andThen(this.ledger.admit(write, settings, res), (admission) => {
      if (admission.outcome === 'refused') return this.refuse(admission);
      if (admission.outcome === 'claimed') return this.#run(admission.claim, next);
      return this.#upload ? this.#compareUpload(admission, this.#upload) : this.#repeat(admission);
    });
  }

  refuse(refused: Refusal): void {
    const { req, res } = this;
    if (!this.#answerable) return;
    reportRefusal(this.settings.core, refused, this.#caller, req);
    // The Stripe, OpenAI and Anthropic SDKs would otherwise retry every 409 and 5xx.
    const retry = String(refused.retryAfterMs !== undefined);
    res.setHeader('X-Should-Retry', retry).setHeader('Stripe-Should-Retry', retry);
    sendProblem(res, refused as never);
  }

  /** While we waited, the client may have gone, or a time-out may have answered it. */
  get #answerable(): boolean {
    return !this.res.destroyed && !this.res.headersSent;
  }

  #run(claim: Claim, next: NextFunction): Awaitable<void> {
    const { req, res, settings } = this;
    // A body that was unread when its client went is lost, and the handler would get none.
    if (res.headersSent || (res.destroyed && req.readableAborted)) return claim.release();

    const upload = this.#upload;
    if (upload) {
      claim.upload = undefined;
      void upload.digest.then((digest) => digest && claim.uploaded(digest));
    }
    new Recorder(res, claim, {
      remember: (status) => this.#remembers(status),
      beforeEnd: upload && (() => upload.finish(settings.waitMs)),
    }).start();
    next();
  }

  #remembers(status: number): boolean {
    const { remember, core } = this.settings;
    // floodGuard's refusal describes the moment, and the write behind it has not run.
    if (stoppedRequests.has(this.req)) return false;
    if (!remember) return status < 400;
    try {
      return remember(status);
    } catch (error) {
      core.warnings.warn('remember_failed', `"remember" threw: ${String(error)}`, this.req);
      return status < 400;
    }
  }

  /** Only now is the body read: a duplicate that took over would have needed it whole. */
  async #compareUpload(duplicate: Duplicate, upload: Upload): Promise<void> {
    const first = duplicate.outcome === 'replay' ? duplicate.answer : duplicate.claim;
    this.req.resume();
    if ((await upload.digest) === first.upload) this.#repeat(duplicate);
    else this.refuse(refusal('idempotency_key_reused'));
  }

  #repeat(duplicate: Duplicate): void {
    const { req, res, settings } = this;
    if (!this.#answerable) return;
    if (duplicate.outcome === 'replay') {
      reportReplay(settings.core, 'stored', this.#caller, req);
      replay(res, duplicate.answer);
    } else if (duplicate.claim.patienceMs <= 0) {
      this.refuse(refusal('idempotency_not_replayable'));
    } else if (follow(res, duplicate.claim, this.ledger.waitingRoom)) {
      reportReplay(settings.core, 'live', this.#caller, req);
    } else {
      this.refuse(refusal('idempotency_in_progress'));
    }
  }

  #warnIfAnonymous(): void {
    if (this.#caller.owner !== ANONYMOUS || isLocal(this.req)) return;
    this.settings.core.warnings.warn(
      'anonymous_idempotency_key',
      'A remote client sent an idempotency key and no credentials. All such clients share one ' +
        'set of keys. Mount authentication first, or pass createRegistry({ identify }).',
      this.req,
    );
  }
}
