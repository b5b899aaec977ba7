import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { root } from './package.js';

export const readText = (path) => readFileSync(join(root, path), 'utf8');

/** The JavaScript and TypeScript blocks of a page. */
export function snippetsOf(path) {
  return [...readText(path).matchAll(/^```[jt]s\n(.*?)^```/gms)].map(([, code]) => code);
}
