import { execFile } from 'node:child_process';
import { cpSync, existsSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll } from '@jest/globals';

export const root = join(__dirname, '../..');

const folders = [];
let tarball;

afterAll(() => {
  for (const folder of folders) rmSync(folder, { recursive: true, force: true });
}, 60_000);

/** An empty folder outside the repository, removed after the test file. */
export function scratchFolder() {
  folders.push(mkdtempSync(join(tmpdir(), 'sessionward-')));
  return folders.at(-1);
}

/** Runs a program to its end and returns its output. A failure rejects with all that it wrote. */
export async function run(cwd, command, ...args) {
  try {
    return (await promisify(execFile)(command, args, { cwd, timeout: 300_000 })).stdout;
  } catch (error) {
    throw new Error(`${error.message}\n${error.stdout}`, { cause: error });
  }
}

/** Copies what the package is built from. */
export function copySources(folder) {
  const sources =
    /^(lib|scripts|docs|examples|package(-lock)?\.json|tsconfig\.json|LICENSE|[A-Z]+\.md|\.npmrc)/;
  const filter = (path) => path === root || sources.test(path.slice(root.length + 1));
  cpSync(root, folder, { recursive: true, filter });
}

/** Packs a copy, since test files run in parallel and each build empties `dist`. */
export function packedTarball() {
  return (tarball ??= (async () => {
    const folder = scratchFolder();
    copySources(folder);
    symlinkSync(join(root, 'node_modules'), join(folder, 'node_modules'), 'junction');
    const output = await run(folder, 'npm', 'pack', '--silent');
    return join(folder, output.trim().split('\n').at(-1));
  })());
}

/** Installs the packed tarball, and any other packages, into a folder as a user would. */
export async function installInto(folder, ...packages) {
  const manifest = join(folder, 'package.json');
  if (!existsSync(manifest)) writeFileSync(manifest, '{ "private": true }');
  const flags = ['--prefer-offline', '--no-audit', '--no-fund'];
  await run(folder, 'npm', 'install', ...flags, await packedTarball(), ...packages);
}
