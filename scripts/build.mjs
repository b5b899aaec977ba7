import { execSync } from 'node:child_process';
import { chmodSync, readFileSync, rmSync } from 'node:fs';
import { buildSync } from 'esbuild';

rmSync('dist', { recursive: true, force: true });
execSync('tsc --project lib', { stdio: 'inherit' });
chmodSync('dist/harness/cli.js', 0o755);

// unbash is ESM-only, which a user's jest cannot require, so it ships as a CommonJS bundle.
const licence = readFileSync('node_modules/unbash/LICENSE', 'utf8');
buildSync({
  entryPoints: ['lib/harness/shell/unbash.ts'],
  outfile: 'dist/harness/shell/unbash.js',
  bundle: true,
  format: 'cjs',
  platform: 'node',
  target: 'node20',
  preserveSymlinks: true,
  banner: { js: `/*! Bundles unbash.\n\n${licence}*/` },
});
rmSync('dist/harness/shell/unbash.d.ts');
