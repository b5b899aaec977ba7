import type { Fields } from '../contract.js';

/**
 * A Buffer's bytes as Latin-1 text. V8 lets up to 64 MB of dead Buffers wait outside its heap, and a
 * full store makes one for each that it takes. Dead text is collected within the heap's limit.
 */
class PackedBytes {
  constructor(readonly latin1: string) {}
}

export type Packed = Readonly<Record<string, Fields[string] | PackedBytes>>;

export function pack(fields: Fields): Packed {
  let packed: Record<string, Packed[string]> | undefined;
  for (const name in fields) {
    const value = fields[name]!;
    if (typeof value !== 'object') continue;
    (packed ??= { ...fields })[name] = new PackedBytes(value.toString('latin1'));
  }
  return packed ?? fields;
}

export function unpack(packed: Packed): Fields {
  let fields: Record<string, Packed[string]> | undefined;
  for (const name in packed) {
    const value = packed[name];
    if (!(value instanceof PackedBytes)) continue;
    (fields ??= { ...packed })[name] = Buffer.from(value.latin1, 'latin1');
  }
  return (fields ?? packed) as Fields;
}
