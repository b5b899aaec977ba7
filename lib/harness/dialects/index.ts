import { claude } from './claude.js';
import { codex } from './codex.js';
import { copilot } from './copilot.js';
import { cursor } from './cursor.js';
import type { NativeDialect } from './dialect.js';
import { gemini } from './gemini.js';
import { opencode } from './opencode.js';

/** The routes, the known tools, `hookConfig` and the command line all follow this list. */
export const DIALECTS = [claude, codex, gemini, copilot, opencode, cursor];

export type HarnessName = (typeof DIALECTS)[number]['name'];

export function dialectNamed(harness: string): NativeDialect<HarnessName> | undefined {
  return DIALECTS.find(({ name }) => name === harness);
}
