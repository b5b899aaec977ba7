import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

export function installed(path) {
  return join(import.meta.dirname, '../node_modules', path);
}

/** Writes text as it is, and anything else as JSON. */
export function put(file, content) {
  mkdirSync(dirname(file), { recursive: true });
  writeFileSync(file, typeof content === 'string' ? content : JSON.stringify(content));
}
