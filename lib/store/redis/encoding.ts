import { isUtf8 } from 'node:buffer';
import { randomBytes } from 'node:crypto';
import type { Fields } from '../contract.js';
import type { Argument } from './client.js';
import { SMALL_BYTES } from './lua/bulk.js';

/** A hundred years, which keeps an instant within the digits that the scripts allow for. */
const MAX_TTL_MS = 100 * 365 * 86_400_000;
const VERSIONS_PER_SEED = 36 ** 4;

/** The session and tenant that created a record or a log. */
export interface Origin {
  session?: string | undefined;
  tenant?: string | undefined;
}

/** The text as JSON. Most needs no escape, and finding that out is quicker than `JSON.stringify`. */
export function quoted(text: string): string {
  return /[^ !#-[\]-~]/.test(text) ? JSON.stringify(text) : `"${text}"`;
}

/**
 * Callers' text as a part of a key. As JSON, no two lists of parts give the same name, a lone
 * surrogate stays apart from every other, and there is no tab or line break.
 */
export function nameOf(...parts: [string | undefined, ...(string | undefined)[]]): string {
  let name = '';
  for (const part of parts)
    name += (name ? ',' : '[') + (part === undefined ? 'null' : quoted(part));
  return `${name}]`;
}

/** What each `nameOf` starts with whose first part is this owner. */
export function ownerPrefix(owner: string): string {
  return `[${quoted(owner)},`;
}

/** The first part of the `nameOf` within a name, or nothing if there is none. */
export function ownerIn(name: string): string {
  return JSON.parse(/\[("(?:[^"\\]|\\.)*")/s.exec(name)?.[1] ?? '""') as string;
}

/** Redis takes only whole, positive times to live. */
export function wholeTtl(ttlMs: number): number {
  return Math.min(Math.max(Math.ceil(ttlMs), 1), MAX_TTL_MS);
}

let seed = '';
let versions = 0;

/** Twelve URL-safe characters that no other write has had. */
export function newVersion(): string {
  const count = versions++ % VERSIONS_PER_SEED;
  if (count === 0) seed = randomBytes(6).toString('base64url');
  return seed + count.toString(36).padStart(4, '0');
}

/** An item's first line, which `lua/items.ts` describes. */
export function headOf(version: string, mark: '-' | 'P' | 'L', { session, tenant }: Origin) {
  return `${version}${mark}${JSON.stringify(session) ?? ''}\t${JSON.stringify(tenant) ?? ''}\n`;
}

export function parseOrigin(origin: Buffer): Origin {
  const [session, tenant] = origin
    .toString()
    .split('\t')
    .map((part) => (part ? (JSON.parse(part) as string) : undefined));
  return { session, tenant };
}

/** A field's line holds its name as JSON, a tab, and JSON text, a number, or `b` and a length. */
export function lineOf(name: string, value: Fields[string]): string {
  const text = typeof value === 'string' ? quoted(value) : value;
  return `${quoted(name)}\t${typeof text === 'object' ? `b${text.length}` : text}\n`;
}

/** Both clients join strings into one write to the socket, and give each Buffer two of its own. */
export function asArgument(value: Argument): Argument {
  const isShortText = typeof value === 'object' && value.length <= SMALL_BYTES && isUtf8(value);
  return isShortText ? value.toString() : value;
}

/** After the head come a line for each field, an empty line, and then the bytes of any Buffers. */
export function encodeRecord(head: string, fields: Fields): Argument {
  let text = head;
  const buffers: Buffer[] = [];
  for (const name in fields) {
    const value = fields[name]!;
    text += lineOf(name, value);
    if (typeof value === 'object') buffers.push(value);
  }
  text += '\n';
  const rest = buffers.map(asArgument);
  if (rest.every((each) => typeof each === 'string')) return text + rest.join('');
  return Buffer.concat([Buffer.from(text), ...buffers]);
}

export function decodeRecord(record: Buffer): Fields {
  const textEnd = record.indexOf('\n\n');
  const [, ...lines] = record.toString('utf8', 0, textEnd).split('\n');
  let at = textEnd + 2;
  const decode = (value: string) => {
    if (value[0] === '"') return JSON.parse(value) as string;
    if (value[0] !== 'b') return Number(value);
    // A copy, since the client's buffer holds other replies too.
    return Buffer.from(record.subarray(at, (at += Number(value.slice(1)))));
  };
  return Object.fromEntries(
    lines.map((line) => {
      const [name, value] = line.split('\t') as [string, string];
      return [JSON.parse(name) as string, decode(value)];
    }),
  );
}
