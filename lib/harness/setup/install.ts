import { chmod, mkdir, realpath, rename, rm, stat, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { commandsInPlugin } from '../dialects/opencode.js';
import type { FlatHookConfig, HookConfig } from '../hook-handlers.js';
import { hooksIn, isOurs, parseSettings, readText, SettingsError } from './settings-file.js';

/** Puts what `hookConfig` gave into a file. False if the file had it already. */
export async function install(
  file: string,
  config: HookConfig | FlatHookConfig | string,
): Promise<boolean> {
  const before = await readText(file);
  if (typeof config === 'string' && before?.trim() && !commandsInPlugin(before)) {
    throw new SettingsError(`${file} holds a plugin that is not as sessionward wrote it.`);
  }
  const after = typeof config === 'string' ? config : merge(file, before ?? '', config);
  if (after === before) return false;

  await mkdir(dirname(file), { recursive: true });
  if (before === undefined) await writeFile(file, after);
  else await replace(await realpath(file), after);
  return true;
}

function merge(file: string, text: string, { hooks: ours, ...rest }: HookConfig | FlatHookConfig) {
  const settings = parseSettings(file, text);
  const hooks = { ...settings.hooks };
  for (const [event, [entry]] of Object.entries<unknown[]>(ours)) {
    const entries: unknown = hooks[event] ?? [];
    if (!Array.isArray(entries)) throw new SettingsError(`"${event}" in ${file} is not a list.`);
    // Codex trusts a hook by its place in the list, so the user's own hooks keep theirs.
    const place = entries.findIndex(
      (each) => hooksIn(each).length > 0 && hooksIn(each).every(isOurs),
    );
    const kept = entries.map(withoutOurs);
    kept[place < 0 ? kept.length : place] = [entry];
    hooks[event] = kept.flat();
  }
  const merged = { ...rest, ...settings, hooks };
  if (JSON.stringify(merged) === JSON.stringify({ ...rest, ...settings })) return text;

  function exact(_name: string, value: unknown): unknown {
    if (typeof value !== 'number' || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    throw new SettingsError(`${file} has a number so large that it would be rounded.`);
  }
  const indent = /^[ \t]+(?=")/m.exec(text)?.[0] ?? 2;
  const json = `${text.startsWith('\uFEFF') ? '\uFEFF' : ''}${JSON.stringify(merged, exact, indent)}\n`;
  return text.includes('\r\n') ? json.replaceAll('\n', '\r\n') : json;
}

/** A list of the entry, or of nothing where it held only hooks of ours. */
function withoutOurs(entry: unknown): unknown[] {
  const hooks = hooksIn(entry);
  if (!hooks.some(isOurs)) return [entry];
  const others = hooks.filter((hook) => !isOurs(hook));
  return others.length > 0 ? [{ ...(entry as object), hooks: others }] : [];
}

/** A harness that reads the file meanwhile, or a full disk, never leaves half of it. */
async function replace(file: string, text: string): Promise<void> {
  const draft = `${file}.${process.pid}.tmp`;
  const { mode } = await stat(file);
  try {
    await writeFile(draft, text, { mode });
    await chmod(draft, mode);
    await rename(draft, file);
  } finally {
    await rm(draft, { force: true });
  }
}
