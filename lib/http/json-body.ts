import { getHeapStatistics } from 'node:v8';
import zlib from 'node:zlib';
import type { Request, Response } from 'express';
import { Refusal } from '../refusal.js';
import { Quota } from '../registry/quota.js';
import { weighText, weighValue } from './json-weight.js';
import { discard, hastenCollection, Received, utf8 } from './received.js';

const MIB = 2 ** 20;
/** A body that weighs less takes no room, so large ones never crowd out the ordinary. */
export const LIGHT = 128 * 1024;
/** A sender that holds room loses it unless it sends another `LIGHT` bytes within this time. */
const STALL_MS = 15_000;
const START_BYTES = 16 * 1024;
/** The most that one parsed body may weigh, unless its limit in bytes calls for more. */
const MAX_WEIGHT = 40 * MIB;
/** Even the densest JSON of this length may be parsed for a moment, and weighed afterwards. */
const SAFE_TO_PARSE = 512 * 1024;

const heapShare = getHeapStatistics().heap_size_limit / 8;
/** At the least, one owner's heaviest body leaves room for another's file of 10 MB. */
const TOTAL_ROOM = Math.floor(Math.max(1.5 * MAX_WEIGHT, Math.min(heapShare, 512 * MIB)));
const OWNER_ROOM = Math.floor(Math.max(MAX_WEIGHT, TOTAL_ROOM / 4));
/** One for the process, since all its routers share one heap. */
const rooms = new Quota({ each: OWNER_ROOM, total: TOTAL_ROOM });

type Inflate = (bytes: Buffer, options: { maxOutputLength: number }) => Buffer;

/** These run one at a time, so that no crowd holds a decompressor's window each. */
const INFLATERS = new Map<string, Inflate | undefined>([
  ['identity', (bytes) => bytes],
  ['gzip', zlib.gunzipSync],
  ['deflate', zlib.inflateSync],
  ['br', zlib.brotliDecompressSync],
  ['zstd', (zlib as { zstdDecompressSync?: Inflate }).zstdDecompressSync],
]);

const TOO_HEAVY = new Refusal('body_too_large', 'The body has too many values.');
const NO_ROOM = new Refusal(
  'too_many_bodies',
  'The server holds too many large bodies at once. Try again shortly.',
  { retryAfterMs: 1000 },
);

export interface JsonBody {
  value: unknown;
  /** Earlier middleware read the body, so the app's own limit applied. */
  parsedByApp: boolean;
  /** About what the value takes on the heap. */
  weight: number;
}

type Unread = Refusal<'malformed_body' | 'body_too_large' | 'too_many_bodies'>;

/** `owner` is whose budget the request is. Never rejects. */
export type JsonBodyReader = (
  req: Request,
  res: Response,
  owner: string,
) => Promise<JsonBody | Unread>;

/** Reads a JSON body of any content type, charset and encoding, parsed already or not. */
export function jsonBodyReader(maxBytes: number): JsonBodyReader {
  const maxWeight = Math.max(MAX_WEIGHT, 2.5 * maxBytes);

  return async (req, res, owner) => {
    const room = new Room(req, res, owner);
    const parsedByApp = req.readableEnded;
    const body: unknown = parsedByApp ? req.body : await receive(req, maxBytes, room);
    if (body instanceof Refusal) return body as Unread;
    if (typeof body === 'object' && !Buffer.isBuffer(body)) {
      return { value: body, parsedByApp, weight: weighValue(body, maxWeight) };
    }

    const bytes = Buffer.isBuffer(body) && !parsedByApp ? inflate(body, req, maxBytes) : body;
    const text = Buffer.isBuffer(bytes) ? decode(bytes, req) : bytes;
    if (Buffer.isBuffer(body) && !parsedByApp) discard(body);
    if (text instanceof Refusal) return text as Unread;
    if (typeof text !== 'string' || text === '') return malformed('is empty');

    const take = (weight: number): number | Unread => {
      if (weight <= maxWeight && room.growTo(weight)) return weight;
      starts.set(req, Buffer.from(text.slice(0, START_BYTES)));
      return weight > maxWeight ? TOO_HEAVY : NO_ROOM;
    };
    // To weigh text costs a third as much as to parse it, and to weigh a value far less.
    const ahead = text.length > SAFE_TO_PARSE ? take(weighText(text, maxWeight)) : undefined;
    const value = ahead instanceof Refusal ? ahead : parse(text);
    if (value instanceof Refusal) return value as Unread;
    const weight = ahead ?? take(weighValue(value, maxWeight));
    if (weight instanceof Refusal) return weight;
    if (!parsedByApp) req.body = value;
    return { value, parsedByApp, weight };
  };
}

const starts = new WeakMap<Request, Buffer>();

/** The first kilobytes of a body that is refused, or that will not be read. Discards the rest. */
export async function startOfBody(req: Request): Promise<string> {
  if (!req.readableEnded && !starts.has(req)) await receive(req, START_BYTES);
  // A text or raw parser of the app's may have read it.
  const start: unknown = starts.get(req) ?? req.body;
  if (Buffer.isBuffer(start)) return utf8(start.subarray(0, START_BYTES));
  return typeof start === 'string' ? start.slice(0, START_BYTES) : '';
}

/** What one body takes of its owner's room, until the response is over. */
class Room {
  #size = 0;
  #giveBack: (() => void)[] | undefined;

  constructor(
    private readonly req: Request,
    private readonly res: Response,
    private readonly owner: string,
  ) {}

  growTo(weight: number): boolean {
    // A body that the app's own limit lets past an owner's room takes all of it.
    const size = Math.min(weight, OWNER_ROOM);
    if (size <= Math.max(LIGHT, this.#size)) return true;
    const { req, res } = this;
    // A response that is over would never give the room back.
    if (res.writableEnded || req.socket.destroyed) return false;
    const giveBack = rooms.take(this.owner, size - this.#size);
    if (!giveBack) return false;
    if (!this.#giveBack) {
      this.#giveBack = [];
      res.once('close', () => this.release()).once('finish', () => this.release());
      // A pipelined response that still waits for the socket is not told when that closes.
      if (!res.socket) req.socket.once('close', () => this.release());
    }
    this.#giveBack.push(giveBack);
    this.#size = size;
    return true;
  }

  release(): void {
    for (const giveBack of this.#giveBack?.splice(0) ?? []) giveBack();
    this.#size = 0;
  }
}

/**
 * Takes room for what has arrived, and not for what is promised. A refused body is read off to its
 * end, since a client that is still sending may never see an earlier answer.
 */
function receive(req: Request, maxBytes: number, room?: Room): Promise<Buffer | Unread> {
  return new Promise((resolve) => {
    const received = new Received(maxBytes);
    // It holds room from half of `LIGHT` on, so the first deadline is set there.
    let progress = -LIGHT / 2;
    let stall: NodeJS.Timeout | undefined;
    let refusal: Unread | undefined;

    function refuse(why: Unread): void {
      refusal = why;
      const bytes = received.take();
      starts.set(req, Buffer.from(bytes.subarray(0, START_BYTES)));
      discard(bytes);
      room?.release();
    }

    function onData(chunk: Buffer | string): void {
      if (refusal) return hastenCollection(chunk);
      const length = received.add(typeof chunk === 'string' ? Buffer.from(chunk) : chunk);
      if (length > maxBytes) return refuse(tooLarge(maxBytes));
      // Its text will be held beside it.
      if (room?.growTo(2 * length) === false) return refuse(NO_ROOM);
      if (length - progress < LIGHT) return;
      progress = length;
      stall = stall?.refresh() ?? setTimeout(() => finish('arrives too slowly'), STALL_MS).unref();
    }

    function finish(fault?: string): void {
      clearTimeout(stall);
      req.off('data', onData).off('close', onClose);
      if (fault && !refusal) refuse(malformed(fault));
      const body = refusal ?? received.take();
      if (!room && !refusal) starts.set(req, body as Buffer);
      resolve(body);
    }

    const onClose = () => finish('was cut short');
    if (req.destroyed) return onClose();
    req.on('data', onData).on('end', finish).on('close', onClose).resume();
  });
}

function inflate(bytes: Buffer, { headers }: Request, maxBytes: number): Buffer | Unread {
  const inflater = INFLATERS.get(headers['content-encoding']?.toLowerCase() || 'identity');
  if (!inflater) return malformed('has an unsupported Content-Encoding');
  try {
    return inflater(bytes, { maxOutputLength: maxBytes });
  } catch (error) {
    const overflows = (error as { code?: string }).code === 'ERR_BUFFER_TOO_LARGE';
    return overflows ? tooLarge(maxBytes) : malformed('does not fit its Content-Encoding');
  }
}

function decode(bytes: Buffer, { headers }: Request): string | Unread {
  const charset = /;\s*charset="?([^";\s]+)/i.exec(headers['content-type'] ?? '')?.[1];
  if (charset === undefined || /^utf-?8$/i.test(charset)) return utf8(bytes);
  const bigEndian = /^utf-?16$/i.test(charset) && (bytes[0] === 0xfe || bytes[0] === 0);
  try {
    return new TextDecoder(bigEndian ? 'utf-16be' : charset).decode(bytes);
  } catch {
    return malformed('has an unsupported charset');
  }
}

function parse(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    // The parser's own message quotes the body.
    return malformed('is not valid JSON');
  }
}

function malformed(fault: string): Unread {
  return new Refusal('malformed_body', `The body ${fault}.`);
}

function tooLarge(maxBytes: number): Unread {
  return new Refusal('body_too_large', `The body is larger than ${maxBytes} bytes.`);
}
