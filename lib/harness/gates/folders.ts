import type { Call } from '../call.js';
import { resolvePath } from '../paths.js';
import type { SessionFields } from '../session-record.js';

/** The folders against which a relative glob is tried. */
export type Folders = () => readonly string[];

/**
 * Claude Code's `cwd` follows a `cd`, so globs are also tried from where the session began. While
 * the store is down, that could be any folder above.
 */
export function foldersOf({ cwd }: Call, fields: SessionFields | undefined): Folders {
  let folders: string[] | undefined;
  function find(): string[] {
    if (cwd === undefined) return [];
    const current = resolvePath('.', cwd);
    if (!fields) return foldersUpFrom(current);
    return fields.cwd && fields.cwd !== cwd ? [current, resolvePath('.', fields.cwd)] : [current];
  }
  return () => (folders ??= find());
}

/** The rest of a resolved path that lies under a resolved folder, in any letter case. */
export function pathUnder(folder: string, path: string): string | undefined {
  const prefix = folder.endsWith('/') ? folder : `${folder}/`;
  const inside = path.slice(0, prefix.length).toLowerCase() === prefix.toLowerCase();
  return inside ? path.slice(prefix.length) : undefined;
}

/** A resolved folder and all those above it. */
function foldersUpFrom(folder: string): string[] {
  return [...folder.matchAll(/\/|$/g)].map(({ index }) => folder.slice(0, index));
}
