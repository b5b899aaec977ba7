/// <reference lib="es2024.string" />
import { createHash, type Hash, hash } from 'node:crypto';
import { types } from 'node:util';

/** Far past any real payload, and far short of the stack. It also ends a cycle. */
export const MAX_DEPTH = 512;
/** Text is hashed in batches: a call per value is slow, and so is one rope of millions. */
const BATCH_LENGTH = 16_384;

/**
 * A digest that two payloads share only if they hold the same data, in any key order. The
 * top-level field `omit` is left out. Undefined if the payload is nested too deep.
 */
export function fingerprint(
  context: unknown,
  payload: unknown,
  omit: string | false = false,
): string | undefined {
  const digest = new Digest();
  return digest.add(context, 0) && digest.add(payload, 0, omit) ? digest.end() : undefined;
}

/** The path, and the query in order of name. Values of one name keep their order. */
export function splitUrl(url: string): [string, string] {
  const at = url.indexOf('?');
  if (at === -1) return [url, ''];
  const pairs = url
    .slice(at + 1)
    .split('&')
    .map((pair) => ({ pair, name: pair.split(/[=[]|%5B/i, 1)[0]! }))
    .sort((a, b) => Number(a.name > b.name) - Number(a.name < b.name));
  return [url.slice(0, at), pairs.map(({ pair }) => pair).join('&')];
}

interface Shape {
  names: string[];
  sorted: { name: string; label: string }[];
}

/** Each value is written with its type and its length or end, so no two read alike. */
class Digest {
  #text = '';
  #hash: Hash | undefined;
  /** The latest at each depth. */
  readonly #shapes: Shape[] = [];

  add(value: unknown, depth: number, omit: string | false = false): boolean {
    if (typeof value === 'string') this.#text += delimited(value);
    else if (typeof value === 'number') this.#text += `#${value};`;
    else if (typeof value === 'object' && value) return this.#addObject(value, depth + 1, omit);
    else this.#text += `${typeof value}:${String(value)};`;
    if (this.#text.length > BATCH_LENGTH) this.#flush();
    return true;
  }

  end(): string {
    return this.#hash ? this.#flush().digest('base64url') : hash('sha256', this.#text, 'base64url');
  }

  #addObject(value: object, depth: number, omit: string | false): boolean {
    if (depth > MAX_DEPTH) return false;
    if (Array.isArray(value)) return this.#addItems(value, depth);
    if (Object.getPrototypeOf(value) !== Object.prototype) {
      if (types.isAnyArrayBuffer(value)) return this.#addBytes(new DataView(value));
      if (ArrayBuffer.isView(value)) return this.#addBytes(value as DataView);
      if (Symbol.iterator in value) return this.#addItems([...(value as Iterable<unknown>)], depth);
      const { toJSON } = value as { toJSON?: unknown };
      if (typeof toJSON === 'function') return this.add(toJSON.call(value), depth);
    }
    return this.#addFields(value as Record<string, unknown>, depth, omit);
  }

  #addItems(items: unknown[], depth: number): boolean {
    this.#text += '[';
    for (const item of items) if (!this.add(item, depth)) return false;
    this.#text += ']';
    return true;
  }

  #addFields(fields: Record<string, unknown>, depth: number, omit: string | false): boolean {
    this.#text += '{';
    for (const { name, label } of this.#shapeOf(fields, depth).sorted) {
      const value = fields[name];
      if (name === omit || value === undefined) continue;
      this.#text += label;
      if (!this.add(value, depth)) return false;
    }
    this.#text += '}';
    return true;
  }

  /** The items of a list mostly have the same fields, which then are sorted only once. */
  #shapeOf(fields: object, depth: number): Shape {
    const names = Object.keys(fields);
    const last = this.#shapes[depth];
    if (last?.names.length === names.length && names.every((name, at) => name === last.names[at])) {
      return last;
    }
    const sorted = names.toSorted().map((name) => ({ name, label: delimited(name) }));
    return (this.#shapes[depth] = { names, sorted });
  }

  #addBytes(bytes: DataView): boolean {
    this.#text += `<${bytes.byteLength}:`;
    this.#flush().update(bytes);
    return true;
  }

  #flush(): Hash {
    this.#hash = (this.#hash ?? createHash('sha256')).update(this.#text);
    this.#text = '';
    return this.#hash;
  }
}

function delimited(text: string): string {
  // UTF-8 writes every lone surrogate as the same character.
  return text.isWellFormed() ? `'${text.length}:${text}` : JSON.stringify(text);
}
