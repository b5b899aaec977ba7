import type { Request, Response } from 'express';
import type { Awaitable } from '../../awaitable.js';
import { keyInBody } from '../key.js';
import { describeFiles } from './files.js';
import { drainUnread, tapBody } from './tap.js';

/** How much of an unparsed body we look at before the app's own parser does. */
const PEEK_BYTES = 2 ** 20;
const JSON_TYPE = /^application\/(?:[^;]*\+)?json\s*(?:;|$)/i;
const FORM_TYPE = /^application\/x-www-form-urlencoded/i;
const MULTIPART_TYPE = /^multipart\//i;
const CHARSET = /;\s*charset\s*=\s*"?([\w-]+)/i;
/** `JSON.parse` rounds such a number, and the handler's parser may not. */
const LONG_INTEGER = /\d{16,}/g;

export type Body = {
  /** Its data, as far as that is known. */
  value?: unknown;
  /** It has the key field, but the app's parser has not run yet. */
  hidesKey?: boolean;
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
  if (!req.readableDidRead && !req.readableEnded)
    return inspectUnread(req, res, type, field, keyed);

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
  const mayHideKey =
    field && !keyed && (isJson || FORM_TYPE.test(type) || MULTIPART_TYPE.test(type));
  // A flowing body would pass the app's parser by while we waited.
  const legible = !req.readableFlowing && req.headers['content-encoding'] === undefined;
  if (!legible || !(mayHideKey || (isJson && keyed))) return { state: 'unread' };

  return peek(req, res).then(({ bytes, whole }): Body => {
    if (!isJson) return { state: 'unread', hidesKey: !!field && formHas(bytes, type, field) };
    const body = whole ? parseJson(bytes, type) : undefined;
    if (!body) return { state: 'unread' };
    // A key that we honoured here would go unseen in the first body too large to look at.
    return { ...body, hidesKey: !keyed && keyInBody(body.value, field) !== undefined };
  });
}

async function peek(req: Request, res: Response): Promise<{ bytes: Buffer; whole: boolean }> {
  const chunks: Buffer[] = [];
  let length = 0;
  const arrived = tapBody(req, (chunk) => {
    chunks.push(chunk);
    return (length += chunk.length) < PEEK_BYTES;
  });
  if (!req.complete && length < PEEK_BYTES) {
    // Asking for more than there is takes nothing, and lets the stream buffer that much.
    req.read(PEEK_BYTES);
    res.once('finish', () => drainUnread(req));
  }
  const whole = await arrived;
  return { bytes: Buffer.concat(chunks.splice(0)), whole };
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

function formHas(bytes: Buffer, type: string, field: string): boolean {
  return FORM_TYPE.test(type)
    ? new URLSearchParams(bytes.toString()).has(field)
    : bytes.includes(`form-data; name="${field}"\r\n`);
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
