import { execSync } from 'node:child_process';
import { readFileSync, rmSync } from 'node:fs';
import { build } from 'rolldown';

const ENTRY_POINTS = ['index', 'store/redis/index', 'harness/cli'];

/** An app that never calls one of these functions does not load its module. */
const LAZY = {
  'harness/harness-guard': 'harnessGuard',
  'harness/hook-config': 'hookConfig',
  'mcp/router': 'mcpSessionRouter',
  'turns/turn-guard': 'turnGuard',
};

/** unbash is ESM-only. The part of zod that we use loads in a sixth of the time of the whole. */
const BUNDLED = ['unbash', 'zod'];

const { dependencies, peerDependencies } = JSON.parse(readFileSync('package.json', 'utf8'));
const external = Object.keys({ ...dependencies, ...peerDependencies });

/** Gives `lib/index.ts` a stand-in for each lazy function, which requires the real one. */
const lazyFunctions = {
  name: 'lazy-functions',
  resolveId(path, importer) {
    if (importer?.startsWith('lazy:')) return { id: path, external: true };
    const module = path.replace(/^\.\/|\.js$/g, '');
    return importer?.endsWith('index.ts') && module in LAZY ? `lazy:${module}` : null;
  },
  load(id) {
    const module = /^lazy:(.+)/.exec(id)?.[1];
    const name = LAZY[module];
    if (!name) return null;
    return `export const ${name} = (...args) => require('./${module}.js').${name}(...args);`;
  },
};

function licencesOf({ moduleIds }) {
  return BUNDLED.filter((name) => moduleIds.some((id) => id.includes(`/node_modules/${name}/`)))
    .map(
      (name) => `/*! Bundles ${name}.\n\n${readFileSync(`node_modules/${name}/LICENSE`, 'utf8')}*/`,
    )
    .join('\n');
}

rmSync('dist', { recursive: true, force: true });
execSync('tsc --project lib', { stdio: 'inherit' });

// A few files load several times faster than many. What two of them need goes into a shared one.
const modules = [...ENTRY_POINTS, ...Object.keys(LAZY)];
await build({
  input: Object.fromEntries(modules.map((name) => [name, `lib/${name}.ts`])),
  platform: 'node',
  external: external.filter((name) => !BUNDLED.includes(name)),
  makeAbsoluteExternalsRelative: false,
  resolve: { symlinks: false },
  plugins: [lazyFunctions],
  transform: { target: 'node20' },
  output: {
    dir: 'dist',
    format: 'cjs',
    strict: true,
    chunkFileNames: 'shared/[name].js',
    comments: { legal: true, annotation: false, jsdoc: false },
    banner: licencesOf,
  },
});
