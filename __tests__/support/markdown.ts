import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { root } from './package.js';

export const readText = (path) => readFileSync(join(root, path), 'utf8');

/** The JavaScript and TypeScript blocks of a page. */
export function snippetsOf(path) {
  return [...readText(path).matchAll(/^```[jt]s\n(.*?)^```/gms)].map(([, code]) => code);
}

/** A page's links to files of the project, with each target as a path from the root. */
export function linksOf(page) {
  const links = readText(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g);
  return Array.from(links, ([, file, anchor]) => ({
    target: file ? join(dirname(page), file) : page,
    anchor,
  }));
}
