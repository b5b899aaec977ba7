import { resolvePath } from './paths.js';
import { isUnknown } from './shell/places.js';

const TEMPORARY =
  /^(?:\/private)?(?:(?:[a-z]:)?\/tmp|\/var\/(?:tmp|folders)|\/dev\/shm|[a-z]:\/(?:windows|users\/[^/]+\/appdata\/local)\/temp)(?:\/|$)/i;
const MAX_NAME_LENGTH = 120;

/** The folder in which a session began, as one call sees it. */
export class Project {
  /** Both are resolved. `cwd` follows the agent's `cd` in some harnesses. */
  readonly folder: string | undefined;
  readonly cwd: string | undefined;

  /** Unless it is `known`, the session may have begun in any folder above `cwd`. */
  constructor(
    folder: string | undefined,
    cwd: string | undefined,
    private readonly known: boolean,
  ) {
    this.cwd = cwd && resolvePath('.', cwd);
    this.folder = folder === undefined || folder === cwd ? this.cwd : resolvePath('.', folder);
  }

  /** A harness that names no folder leaves nothing outside. */
  contains(path: string | undefined): boolean {
    if (this.folder === undefined || path === undefined) return true;
    return !isUnknown(path) && comparable(path).startsWith(comparable(this.folder));
  }

  /** Whether a path lies in a temporary folder, and neither in the project nor around it. */
  isScratch(path: string): boolean {
    if (!this.known || !TEMPORARY.test(path)) return false;
    if (this.folder === undefined) return true;
    const [fixed] = comparable(path).split(/[*?[$]/, 1) as [string];
    return !this.contains(path) && !comparable(this.folder).startsWith(fixed);
  }

  /** The offsets in a path from which a glob is tried: its start, `cwd` and the project. */
  rootsOf(path: string): number[] {
    const roots = [0];
    for (const folder of this.folder === this.cwd ? [this.cwd] : [this.cwd, this.folder]) {
      if (folder === undefined) continue;
      if (this.known && path[folder.length] === '/' && path.startsWith(folder)) {
        roots.push(folder.length + 1);
        continue;
      }
      const names = folder.toLowerCase().replace(/\/$/, '').split('/');
      roots.push(...offsetsUnder(names, path).slice(this.known ? names.length - 1 : 0));
    }
    return roots;
  }

  /** A path as a denial names it: short, and on one line. */
  nameOf(path: string): string {
    const inside = this.folder !== undefined && path.startsWith(`${this.folder}/`);
    const name = inside ? path.slice(this.folder!.length + 1) : path;
    const short = name.length > MAX_NAME_LENGTH ? `…${name.slice(-MAX_NAME_LENGTH)}` : name;
    return short.replace(/\p{Cc}/gu, '?');
  }
}

/** On macOS, `/tmp` and `/var` are links into `/private`. */
function comparable(path: string): string {
  const lower = path.toLowerCase();
  const plain = lower.startsWith('/private/') ? lower.slice('/private'.length) : lower;
  return plain.endsWith('/') ? plain : `${plain}/`;
}

/** Where a resolved path goes on after each of those names, for as long as it follows them. */
function offsetsUnder(names: string[], path: string): number[] {
  const offsets: number[] = [];
  let start = 0;
  for (const name of names) {
    const end = path.indexOf('/', start);
    if (end < 0 || path.slice(start, end).toLowerCase() !== name) break;
    offsets.push((start = end + 1));
  }
  return offsets;
}
