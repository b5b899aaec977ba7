import type { ServerResponse } from 'node:http';
import { EventLog, parseEventId } from '../../http/event-log.js';
import { DEFAULT_KEEP_ALIVE_MS } from '../../http/viewer.js';
import { CALL_LOG_LIMITS, type ReplyStreams } from '../protocol/reply.js';

const GET_LOG_LIMITS = { maxBytes: 2 ** 20, keepAliveMs: DEFAULT_KEEP_ALIVE_MS };
const ASLEEP_LOG_BYTES = 16 * 1024;
const MAX_BACKLOG_CHARACTERS = 256 * 1024;
const MAX_FINISHED_LOGS = 256;
const MAX_FINISHED_BYTES = 4 * 2 ** 20;
const RECONNECT_MS = 1000;
const CALL_PREFIX = 'call.';

/** Its ids are marked, so that no instance takes a call's lost stream for the GET stream. */
class CallLog extends EventLog {
  override eventId(sequence: number): string {
    return CALL_PREFIX + super.eventId(sequence);
  }
}

export function isCallEventId(eventId: string | undefined): eventId is string {
  return eventId?.startsWith(CALL_PREFIX) ?? false;
}

/** One session's event streams: its GET stream, and one for each call that needed it. */
export class SessionStreams implements ReplyStreams {
  readonly #running = new Map<string, EventLog>();
  readonly #finished = new Map<string, EventLog>();
  #finishedBytes = 0;
  #standalone: EventLog | undefined;
  /** The GET stream's events up to this one are never replayed. */
  #forgotten = 0;
  /** Messages for the GET stream that came while none was open here. */
  #backlog: string[] = [];
  #backlogCharacters = 0;

  /** `primed`: the client understands an event with an id and no data. */
  constructor(readonly primed: boolean) {}

  get listening(): boolean {
    return (this.#standalone?.viewerCount ?? 0) > 0;
  }

  /** The latest GET stream was opened here, though it may have dropped since. */
  get hasListened(): boolean {
    return this.#standalone !== undefined;
  }

  open(res: ServerResponse): EventLog {
    const log = new CallLog(CALL_LOG_LIMITS);
    this.#running.set(log.id, log);
    this.#attach(log, res, 0);
    return log;
  }

  ended(log: EventLog): void {
    if (!this.#running.delete(log.id)) return;
    this.#finished.set(log.id, log);
    this.#finishedBytes += log.bytes;
    for (const oldest of this.#finished.values()) {
      const fits =
        this.#finished.size <= MAX_FINISHED_LOGS && this.#finishedBytes <= MAX_FINISHED_BYTES;
      if (fits || oldest === log) return;
      this.#finished.delete(oldest.id);
      this.#finishedBytes -= oldest.bytes;
    }
  }

  /** Picks up a call's stream after the given event. False if that stream is not held. */
  resume(res: ServerResponse, eventId: string): boolean {
    const { logId = '', sequence = 0 } = parseEventId(eventId.slice(CALL_PREFIX.length)) ?? {};
    const log = this.#running.get(logId) ?? this.#finished.get(logId);
    if (!log || sequence > log.last) return false;
    // Any other answer would have the client reconnect for ever.
    if (log.ended && sequence === log.last) res.writeHead(204).end();
    else this.#attach(log, res, sequence);
    return true;
  }

  /** Opens the GET stream, in place of any other. */
  listen(res: ServerResponse, eventId: string | undefined): void {
    const log = (this.#standalone ??= new EventLog(GET_LOG_LIMITS));
    const position = parseEventId(eventId);
    const after = position?.logId === log.id ? Math.min(position.sequence, log.last) : log.last;
    this.#attach(log, res, Math.max(after, this.#forgotten));
    for (const json of this.takeBacklog()) log.append('message', json);
  }

  /** Resolves once the client has kept up. Undefined if the message has to wait for a stream. */
  send(json: string): Promise<void> | undefined {
    if (this.listening) {
      this.#standalone!.append('message', json);
      return this.#standalone!.drained();
    }
    this.#backlog.push(json);
    this.#backlogCharacters += json.length;
    while (this.#backlogCharacters > MAX_BACKLOG_CHARACTERS && this.#backlog.length > 1) {
      this.#backlogCharacters -= this.#backlog.shift()!.length;
    }
    return undefined;
  }

  takeBacklog(): string[] {
    this.#backlogCharacters = 0;
    return this.#backlog.splice(0);
  }

  /** Hangs up the GET stream. The client may resume it. */
  pause(): void {
    this.#standalone?.disconnect();
  }

  stopListening(): void {
    this.pause();
    this.#standalone = undefined;
    this.#forgotten = 0;
  }

  /** Keeps only the GET stream's tail. A client that is reading a call's last events gets them. */
  shrink(): void {
    this.#standalone?.trim(ASLEEP_LOG_BYTES);
    this.#running.clear();
    this.#finished.clear();
    this.#finishedBytes = 0;
  }

  /** Puts all that has been sent, or is waiting, out of reach. An open GET stream stays open. */
  forget(): void {
    this.shrink();
    this.takeBacklog();
    this.#forgotten = this.#standalone?.last ?? 0;
  }

  #attach(log: EventLog, res: ServerResponse, after: number): void {
    log.disconnect();
    const priming = `id: ${log.eventId(after)}\nretry: ${RECONNECT_MS}\ndata: \n\n`;
    // A comment, since some proxies hold back the headers until the body begins.
    log.attach(res, after, this.primed ? priming : ': open\n\n');
  }
}
