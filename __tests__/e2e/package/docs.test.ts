import { existsSync, readdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { expect, test } from '@jest/globals';
import { readText, snippetsOf } from '../../support/markdown.js';
import { root, run, scratchFolder } from '../../support/package.js';

const filesIn = (folder, ending) =>
  readdirSync(join(root, folder), { recursive: true })
    .filter((file) => file.endsWith(ending))
    .map((file) => join(folder, file));

const pages = ['README.md', 'CONTRIBUTING.md', ...filesIn('docs', '.md')];

test('every snippet compiles', async () => {
  const folder = scratchFolder();
  const write = (name, text) => writeFileSync(join(folder, name), text);
  for (const page of pages) {
    snippetsOf(page).forEach((code, index) => {
      write(`${basename(page)}-${index + 1}.mts`, `${code}\nexport {};`);
    });
  }
  write(
    'globals.d.ts',
    `declare const express: typeof import('express');
     declare const app: import('express').Express;
     declare const registry: import('sessionward').Registry;`,
  );
  write('tsconfig.json', JSON.stringify({ extends: join(root, 'tsconfig.json'), include: ['.'] }));
  symlinkSync(join(root, 'node_modules'), join(folder, 'node_modules'), 'junction');

  expect(readdirSync(folder).length).toBeGreaterThan(15);
  expect(await run(folder, join(root, 'node_modules/.bin/tsc'))).toBe('');
}, 120_000);

test('every link leads to a file, and to a heading in it', () => {
  const broken = pages.flatMap((page) =>
    [...readText(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g)]
      .filter(([, file, anchor]) => {
        const target = file ? join(dirname(page), file) : page;
        if (!existsSync(join(root, target))) return true;
        return anchor && !anchorsOf(target).includes(anchor);
      })
      .map(([link]) => `${page} ${link}`),
  );
  expect(broken).toEqual([]);
});

test('the README lists every page', () => {
  const readme = readText('README.md');
  expect(filesIn('docs', '.md').filter((page) => !readme.includes(`(${page})`))).toEqual([]);
});

test('the docs list every code in the source, and no other', () => {
  const source = filesIn('lib', '.ts').map(readText).join('\n');
  const tables = pages.map(
    (page) =>
      readText(page)
        .split(/^## Codes$/m)[1]
        ?.split(/^## /m)[0],
  );
  const listed = [...tables.join('\n').matchAll(/^\| `(\w+)`/gm)].map(([, code]) => code);
  const used = [...source.matchAll(/(?:\bcode(?::| =) |[wW]arn\w*\(\s*)'([a-z]+_[a-z_]+)'/g)];

  expect(used.map(([, code]) => code).filter((code) => !listed.includes(code))).toEqual([]);
  expect(listed.filter((code) => !new RegExp(`\\b${code}\\b`).test(source))).toEqual([]);
});

function anchorsOf(page) {
  return [...readText(page).matchAll(/^#+ (.+)$/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replaceAll(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );
}
