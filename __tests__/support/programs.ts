import { existsSync } from 'node:fs';
import { delimiter, resolve } from 'node:path';
import { describe } from '@jest/globals';

export function findProgram(name) {
  return process.env.PATH.split(delimiter)
    .map((folder) => resolve(folder, name))
    .find(existsSync);
}

/** `describe`, for tests that need a program: skipped aloud without it, and a failure in CI. */
export function describeWith(program, name, body) {
  const found = findProgram(program);
  if (!found && process.env.CI && process.env.CI !== 'false') {
    throw new Error(`${program} is not installed, and CI may not skip "${name}".`);
  }
  if (!found) process.stderr.write(`SKIPPED "${name}": ${program} is not installed.\n`);
  (found ? describe : describe.skip)(name, body);
}
