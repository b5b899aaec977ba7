import { FORM_TYPE, JSON_TYPE, MULTIPART_TYPE } from './media-types.js';

/** Is shown each chunk of a body in turn, and returns true at the one that has the key field. */
export type KeyFinder = (chunk: Buffer) => boolean;

const [SPACE, QUOTE, BACKSLASH, COMMA, START_OF_NULL] = Buffer.from(' "\\,n');
const [OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY] = Buffer.from('{}[]');

/** Undefined for a type of body that has no fields. */
export function keyFinder(type: string, field: string): KeyFinder | undefined {
  if (JSON_TYPE.test(type)) return jsonFinder(field);
  if (FORM_TYPE.test(type)) return textFinder(`&${encodeURIComponent(field)}=`, '&');
  if (MULTIPART_TYPE.test(type)) return textFinder(`form-data; name="${field}"\r\n`, '');
  return undefined;
}

/** `start` counts as coming before the body. */
function textFinder(text: string, start: string): KeyFinder {
  const wanted = Buffer.from(text);
  let tail = Buffer.from(start);
  return (chunk) => {
    const bytes = Buffer.concat([tail, chunk]);
    tail = bytes.subarray(-wanted.length);
    return bytes.includes(wanted);
  };
}

/** Finds a top-level field that is not null, and keeps nothing of the body. */
function jsonFinder(field: string): KeyFinder {
  const label = Buffer.from(`${JSON.stringify(field)}:`);
  let place: 'structure' | 'string' | 'escape' = 'structure';
  let depth = 0;
  /** How much of `label` the current top-level member has matched, or -1 once it differs. */
  let matched = -1;

  return (chunk) => {
    for (let at = 0; at < chunk.length; at += 1) {
      const byte = chunk[at]!;
      if (place === 'structure' && byte <= SPACE!) continue;
      if (matched === label.length && byte !== START_OF_NULL) return true;
      if (matched >= 0) matched = byte === label[matched] ? matched + 1 : -1;

      if (place === 'escape') place = 'string';
      else if (byte === QUOTE) place = place === 'string' ? 'structure' : 'string';
      else if (byte === BACKSLASH) place = 'escape';
      else if (place === 'structure') {
        if (byte === OPEN_OBJECT || byte === OPEN_ARRAY) depth += 1;
        if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) depth -= 1;
        if (depth === 1 && (byte === OPEN_OBJECT || byte === COMMA)) matched = 0;
      }
    }
    return false;
  };
}
