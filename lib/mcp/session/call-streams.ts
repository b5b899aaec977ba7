import { randomBytes } from 'node:crypto';
import type { ServerResponse } from 'node:http';
import { setTimeout as delay } from 'node:timers/promises';
import { Refusal, storeUnavailable } from '../../refusal.js';
import type { Log, LogPage } from '../../store/contract.js';
import { Pump } from '../../stream/pump.js';
import { eventOf, framesOf, idLine, KEEP_ALIVE, openEventStream } from '../../stream/sse.js';
import { CALL_TERMS, CallStream, openingOf, skippingGaps } from '../call-stream.js';
import { failure, type RequestId, responseJson, RpcCode, type RpcRequest } from '../protocol.js';
import type { SessionStreams } from './streams.js';

/** A response that went out whole may still have been lost on its way. */
const KEEP_DELIVERED_MS = 30_000;
const MAX_DELIVERED_BYTES = 4 * 2 ** 20;
const MAX_DELIVERED_STREAMS = 256;
/** How long a stream that is being closed may take over its last events. */
const LINGER_MS = 1000;

/** A random name, the ids of the requests that the stream answers, and the cursor. */
const CALL_EVENT_ID = /^(call\.[\w-]{12}\.([\w-]*))\.(\d{1,15})$/;
const MAX_IDS_LENGTH = 2048;
/** Names the last event of any broken stream, after which there is nothing to resume. */
const OVER = 'call.over';

const BROKEN = failure(
  RpcCode.serverError,
  'The server stopped before it answered. The call may have taken effect.',
);

const STREAM_NOT_FOUND = new Refusal(
  'stream_not_found',
  'The stream that Last-Event-ID names is no longer kept. Make the call again.',
);

export function isCallEventId(eventId: string | undefined): eventId is string {
  return eventId?.startsWith('call.') ?? false;
}

/** Waits for a stream's last events, but not for a client that reads nothing. */
export async function linger(lastEvents: Promise<unknown>): Promise<void> {
  await Promise.race([lastEvents, delay(LINGER_MS, undefined, { ref: false })]);
}

/** The streams of one session's calls. Each is a log that any instance can resume. */
export class CallStreams {
  /** Those that this instance writes. */
  readonly #running = new Map<string, CallStream>();
  /** Those that a GET has resumed here, whichever instance writes them. */
  readonly #resumed = new Map<string, Pump>();
  readonly #delivered: { log: Log; bytes: number; at: number }[] = [];

  constructor(
    private readonly host: SessionStreams,
    private readonly now: () => number,
  ) {}

  get reading(): boolean {
    return this.#resumed.size > 0;
  }

  /** Event ids carry the requests' ids, so that they can be failed when the log is beyond reading. */
  open(res: ServerResponse, requests: RpcRequest[]): CallStream {
    const ids = requests.map(({ id }) => id);
    const { host } = this;
    const packed = Buffer.from(JSON.stringify(ids)).toString('base64url');
    const random = randomBytes(9).toString('base64url');
    const name = `call.${random}.${packed.length <= MAX_IDS_LENGTH ? packed : ''}`;
    const log = host.logAt(name);
    const stream = new CallStream(log, host.termsOf(CALL_TERMS), res, {
      name,
      primed: host.primed,
    });
    this.#running.set(name, stream);
    void stream.done.then((delivered) => {
      this.#running.delete(name);
      if (delivered) this.#delivered.push({ log, bytes: stream.bytes, at: this.now() });
      this.dropDelivered();
    });
    return stream;
  }

  /** Picks a stream up after the given event, in place of any other reader. Resolves to its name. */
  async resume(res: ServerResponse, eventId: string): Promise<string | undefined | Refusal> {
    // Any other answer would have the client reconnect for ever.
    const nothingMore = () => void res.writeHead(204).end();
    if (eventId.startsWith(OVER)) return nothingMore();
    const [, name, packed, cursor] = CALL_EVENT_ID.exec(eventId) ?? [];
    if (name === undefined) return STREAM_NOT_FOUND;
    const log = this.host.logAt(name);
    const page = await log.read(Infinity).catch(storeUnavailable);
    if (!page || page instanceof Refusal) return page ?? STREAM_NOT_FOUND;
    // The writer's own client may be ahead of the store, so a cursor past the end is no fault.
    const after = Number(cursor);
    if (page.state === 'ended' && after >= page.last) return nothingMore();

    this.hangUp(name);
    openEventStream(res);
    res.write(openingOf({ name, primed: this.host.primed }, after));
    void this.#follow(log, res, name, after, packed!);
    return name;
  }

  /** Ends the response that reads this stream here. The call goes on. */
  hangUp(name: string): void {
    (this.#resumed.get(name) ?? this.#running.get(name)?.reader)?.stop();
  }

  /** Lets the streams that this instance writes finish, and leaves the others to be resumed. */
  async close(): Promise<void> {
    const resumed = [...this.#resumed.values()];
    const written = [...this.#running.values()].map(({ done }) => done);
    await linger(
      Promise.all(written).then(() => Promise.all(resumed.map((pump) => pump.caughtUp()))),
    );
    for (const pump of resumed) pump.stop();
  }

  /** Deletes the logs that reached their client long ago, or that newer ones have crowded out. */
  dropDelivered(keepMs = KEEP_DELIVERED_MS): void {
    const kept = this.#delivered;
    const oldest = this.now() - keepMs;
    let bytes = kept.reduce((sum, each) => sum + each.bytes, 0);
    const crowded = () => kept.length > (bytes > MAX_DELIVERED_BYTES ? 1 : MAX_DELIVERED_STREAMS);
    while (kept[0] && (kept[0].at <= oldest || crowded())) {
      const dropped = kept.shift()!;
      bytes -= dropped.bytes;
      // It expires by itself if the store is down.
      dropped.log.delete().catch(() => {});
    }
  }

  async #follow(log: Log, res: ServerResponse, name: string, after: number, packed: string) {
    const encode = (page: LogPage) => framesOf(page, name);
    const pump = new Pump(skippingGaps(log), res, { after, encode, keepAlive: KEEP_ALIVE });
    const running = this.#running.get(name);
    if (running) running.reader = pump;
    this.#resumed.set(name, pump);

    const end = await pump.done;
    if (this.#resumed.get(name) === pump) this.#resumed.delete(name);
    res.end(end === 'broken' ? failuresOf(packed) : '');
    this.host.session.settle();
  }
}

/** A log was found under these ids, so this router packed them. */
function failuresOf(packed: string): string {
  const ids = JSON.parse(Buffer.from(packed, 'base64url').toString() || '[null]') as RequestId[];
  return ids.map((id) => idLine(OVER, 0) + eventOf('message', responseJson(id, BROKEN))).join('');
}
