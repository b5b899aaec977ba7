import type { Request, Response } from 'express';
import type { Awaitable } from '../../awaitable.js';
import { keyInBody } from '../key.js';
import { describeFiles } from './files.js';
import { keyFinder } from './key-finder.js';
import { FORM_TYPE, JSON_TYPE, MULTIPART_TYPE } from './media-types.js';
import { peek, PEEK_BYTES } from './peek.js';

const CHARSET = /;\s*charset\s*=\s*"?([\w-]+)/i;
/** `JSON.parse` rounds such a number, and the handler's parser may not. */
const LONG_INTEGER = /\d{16,}/g;

export type Body = {
  /** Its data, as far as that is known. */
  value?: unknown;
  /** It has the key field, but the app's parser has not run yet. */
  hidesKey?: boolean | undefined;
} & (
  | { state: 'known'; /** What else tells it from another body. */ extra?: unknown }
  /** It can only be compared byte for byte, as it streams. */
  | { state: 'unread' }
  /** Earlier middleware read it, and left us too little of it. */
  | { state: 'consumed' }
);

/** Finds out what can be known of a body. Without `keyed`, only the key in it matters. */
export function inspectBody(
  req: Request,
  res: Response,
  field: string | false,
  keyed: boolean,
): Awaitable<Body> {
  const { headers } = req;
  const value: unknown = req.body;
  const sent = headers['transfer-encoding'] !== undefined || Number(headers['content-length']) > 0;
  if (!sent) return { state: 'known', value };
  const type = headers['content-type'] ?? '';
  if (!req.readableDidRead && !req.readableEnded) {
    return inspectUnread(req, res, type, field, keyed);
  }

  if (MULTIPART_TYPE.test(type) && isPlain(value)) {
    const wanted = keyed || keyInBody(value, field) !== undefined;
    return wanted ? withFiles(req, value) : { state: 'known', value };
  }
  const isJson = JSON_TYPE.test(type);
  if (isJson && (typeof value === 'string' || Buffer.isBuffer(value))) {
    return parseJson(value, type) ?? { state: 'known', value };
  }
  // Express 4's parsers leave `{}` behind for a type that they skip.
  const mayBeEmpty = isJson || FORM_TYPE.test(type) || Number(headers['content-length']) === 2;
  const skipped = value === undefined || (!mayBeEmpty && isPlain(value) && isEmpty(value));
  return { state: skipped ? 'consumed' : 'known', value };
}

async function withFiles(req: Request, value: object): Promise<Body> {
  const files = await describeFiles(req);
  const seen = files !== undefined && (files.length > 0 || !isEmpty(value) || isMulters(value));
  return seen ? { state: 'known', value, extra: files } : { state: 'consumed', value };
}

function inspectUnread(
  req: Request,
  res: Response,
  type: string,
  field: string | false,
  keyed: boolean,
): Awaitable<Body> {
  const isJson = JSON_TYPE.test(type);
  const findsKey = field && !keyed ? keyFinder(type, field) : undefined;
  // A flowing body would pass the app's parser by while we waited.
  if (req.readableFlowing || !(findsKey || (isJson && keyed))) return { state: 'unread' };

  return peek(req, res).then((bytes): Body => {
    const body = bytes && isJson ? parseJson(bytes, type) : undefined;
    if (!body) return { state: 'unread', hidesKey: bytes && findsKey?.(bytes) };
    // A key that we honoured here would go unseen in the first body too large to look at.
    return { ...body, hidesKey: !keyed && keyInBody(body.value, field) !== undefined };
  });
}

/** JSON that reached us as text or bytes. Undefined where only the bytes can be trusted. */
function parseJson(source: string | Buffer, type: string): Body | undefined {
  if (source.length >= PEEK_BYTES) return undefined;
  try {
    const text =
      typeof source === 'string'
        ? source
        : new TextDecoder(CHARSET.exec(type)?.[1], { fatal: true }).decode(source);
    const value: unknown = JSON.parse(text);
    return { state: 'known', value, extra: text.match(LONG_INTEGER)?.sort() };
  } catch {
    return undefined;
  }
}

function isPlain(value: unknown): value is object {
  return typeof value === 'object' && value !== null && !ArrayBuffer.isView(value);
}

/** multer's fields have no prototype, which tells an empty form from Express 4's `{}`. */
function isMulters(value: object): boolean {
  return Object.getPrototypeOf(value) === null;
}

function isEmpty(value: object): boolean {
  return Object.keys(value).length === 0;
}
