import type { Transform } from 'node:stream';
import * as zlib from 'node:zlib';

interface Coding {
  decoder(): Transform;
  decode(bytes: Buffer, options: { maxOutputLength: number }): Buffer;
}

/** Those that compression() writes and Express's parsers read. */
const CODINGS = new Map<string, Coding>([
  ['gzip', { decoder: zlib.createGunzip, decode: zlib.gunzipSync }],
  ['deflate', { decoder: zlib.createInflate, decode: zlib.inflateSync }],
  ['br', { decoder: zlib.createBrotliDecompress, decode: zlib.brotliDecompressSync }],
]);

export function codingNamed(name: string): Coding | undefined {
  return CODINGS.get(name.toLowerCase());
}
