import type { Fields } from '../contract.js';
import type { Argument } from './client.js';

const QUOTE = '"'.charCodeAt(0);
const BYTES_MARK = Buffer.from('b');

/** Callers' text as a part of a key. As JSON, no two lists of parts give the same name. */
export function nameOf(...parts: (string | undefined)[]): string {
  return JSON.stringify(parts);
}

/**
 * A value's first byte gives its type. Text is stored as JSON, which unlike UTF-8 keeps a lone
 * surrogate apart from every other.
 */
export function encode(value: Fields[string]): Argument {
  if (typeof value === 'string') return JSON.stringify(value);
  return typeof value === 'number' ? String(value) : Buffer.concat([BYTES_MARK, value]);
}

function decode(stored: Buffer): Fields[string] {
  if (stored[0] === QUOTE) return JSON.parse(stored.toString()) as string;
  // A copy, since the client's buffer holds other replies too.
  if (stored[0] === BYTES_MARK[0]) return Buffer.from(stored.subarray(1));
  return Number(stored.toString());
}

/** Reads a hash's names and values. A name that is not JSON text is the store's own. */
export function decodeFields(hash: Buffer[]): Fields {
  const fields: [string, Fields[string]][] = [];
  for (let at = 0; at < hash.length; at += 2) {
    if (hash[at]![0] === QUOTE) fields.push([decode(hash[at]!) as string, decode(hash[at + 1]!)]);
  }
  return Object.fromEntries(fields);
}
