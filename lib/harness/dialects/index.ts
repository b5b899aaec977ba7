import { claude } from './claude.js';
import { codex } from './codex.js';
import { gemini } from './gemini.js';

/** The routes, the known tools, `hookConfig` and the command line all follow this list. */
export const DIALECTS = [claude, codex, gemini];

export type HarnessName = (typeof DIALECTS)[number]['name'];

export function dialectNamed(harness: string) {
  return DIALECTS.find(({ name }) => name === harness);
}
