import type { Request, Response } from 'express';
import { z } from 'zod';
import { parseOptions, positiveInteger, timerMs } from '../options.js';
import { EventLog, parseEventId } from './event-log.js';
import { sendProblem } from './problem.js';
import { DEFAULT_KEEP_ALIVE_MS } from './viewer.js';

export interface EventStreamOptions {
  /** How much is kept for viewers that join late or reconnect. Default: 1 MiB. */
  maxBytes?: number;
  /** Further viewers get 503. Default: 100. */
  maxViewers?: number;
  /** A viewer that reads nothing for four of these periods is dropped. Default: 15 s. */
  keepAliveMs?: number;
}

export interface EventStream {
  /** Sends `data` as JSON to every viewer. Never waits for one, and does nothing after `end`. */
  send(this: void, event: string, data?: unknown): void;
  /** A route handler: replays from `Last-Event-ID` or `?lastEventId=`, then follows live. */
  serve(this: void, req: Request, res: Response): void;
  /** Sends a last event, `end`, and finishes each viewer's response after it. */
  end(this: void, data?: unknown): void;
  readonly viewerCount: number;
}

const schema = z.strictObject({
  maxBytes: positiveInteger.default(2 ** 20),
  maxViewers: positiveInteger.default(100),
  keepAliveMs: timerMs.default(DEFAULT_KEEP_ALIVE_MS),
});

const EVENT_NAME = /^(?!(?:gap|end)$)[^\r\n]+$/;

/**
 * A bounded log of server-sent events that viewers can join, leave and resume.
 *
 * @example
 * const events = eventStream();
 * app.get('/events', events.serve);
 * events.send('output', { text: 'Hello' });
 */
export function eventStream(options?: EventStreamOptions): EventStream {
  const { maxViewers, ...limits } = parseOptions('eventStream', schema, options);
  const log = new EventLog(limits);
  const append = (event: string, data: unknown) =>
    log.append(event, JSON.stringify(data) ?? 'null');

  return {
    send(event, data) {
      if (typeof event !== 'string' || !EVENT_NAME.test(event)) {
        throw new TypeError('eventStream: name each event in one line, and not "gap" or "end".');
      }
      append(event, data);
    },
    serve(req, res) {
      const seen = lastSeen(log, req);
      // 204 is what tells an EventSource to stop reconnecting.
      if (log.ended && seen === log.last) return void res.status(204).end();
      if (log.viewerCount >= maxViewers) {
        const detail = `This stream has its limit of ${maxViewers} viewers (maxViewers).`;
        const retryAfterMs = limits.keepAliveMs;
        return sendProblem(res, { status: 503, code: 'too_many_viewers', detail, retryAfterMs });
      }
      log.attach(res, seen ?? 0, gapEvent(log, seen));
    },
    end(data) {
      append('end', data);
      log.end();
    },
    get viewerCount() {
      return log.viewerCount;
    },
  };
}

/** The number of the viewer's last event: 0 for a new viewer, undefined for an id not ours. */
function lastSeen(log: EventLog, req: Request): number | undefined {
  const eventId = req.headers['last-event-id'] || req.query.lastEventId;
  if (!eventId) return 0;
  const position = parseEventId(eventId);
  return position?.logId === log.id && position.sequence <= log.last
    ? position.sequence
    : undefined;
}

function gapEvent(log: EventLog, seen: number | undefined): string {
  const missed = seen === undefined ? null : log.first - 1 - seen;
  if (missed !== null && missed <= 0) return '';
  return `id: ${log.eventId(log.first - 1)}\nevent: gap\ndata: ${JSON.stringify({ missed })}\n\n`;
}
