// Scores the router with the official MCP conformance suite. Usage: npm run test:conformance
import { execSync, fork, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';

const here = fileURLToPath(new URL('.', import.meta.url));
const suite = join(here, 'node_modules/@modelcontextprotocol/conformance');

/** For each revision: how many scenarios it scores, and the unscored ones that must pass too. */
const REVISIONS = {
  '2025-11-25': { scored: 30, also: ['server-session-lifecycle', 'server-sse-polling'] },
  '2026-07-28': {
    scored: 37,
    also: ['http-header-validation', 'http-custom-header-server-validation'],
  },
};

const FIXTURES = [
  { sdk: 'v2', reusable: false, revisions: ['2025-11-25', '2026-07-28'] },
  { sdk: 'v2', reusable: true, revisions: ['2025-11-25', '2026-07-28'] },
  { sdk: 'v1', reusable: false, revisions: ['2025-11-25'] },
  { sdk: 'v1', reusable: true, revisions: ['2025-11-25'] },
];

if (Number.parseInt(process.versions.node) < 22) {
  console.error(`The conformance suite needs Node 22 or later. This is Node ${process.version}.`);
  process.exit(1);
}
execSync('npm ci --no-audit --no-fund', { cwd: here, stdio: 'inherit' });

for (const fixture of FIXTURES) {
  const { child, url } = await startFixture(fixture);
  try {
    for (const revision of fixture.revisions) report(fixture, revision, await run(url, revision));
  } finally {
    child.kill();
  }
}

async function startFixture(fixture) {
  const child = fork(join(here, 'fixture/serve.mjs'), [JSON.stringify(fixture)], {
    cwd: join(here, '../../..'),
    execArgv: ['--import', 'tsx'],
  });
  const port = await new Promise((resolve, reject) => {
    child.once('message', resolve);
    child.once('exit', () => reject(new Error('The fixture did not start.')));
  });
  return { child, url: `http://127.0.0.1:${port}/mcp` };
}

/** Resolves to the checks of each scenario that ran, by its name. */
async function run(url, revision) {
  const output = mkdtempSync(join(tmpdir(), 'conformance-'));
  try {
    const options = ['--url', url, '--requirements', revision, '--output-dir', output];
    const child = spawn(process.execPath, [join(suite, 'dist/index.js'), 'server', ...options]);
    const [, errors] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, 'close'),
    ]);
    const folders = readdirSync(output);
    if (folders.length === 0) throw new Error(`The suite ran no scenario.\n${errors}`);
    return new Map(
      folders.map((folder) => [
        /^server-(.+)-\d{4}-\d\d-\d\dT/.exec(folder)[1],
        JSON.parse(readFileSync(join(output, folder, 'checks.json'), 'utf8')),
      ]),
    );
  } finally {
    rmSync(output, { recursive: true, force: true });
  }
}

function report({ sdk, reusable }, revision, results) {
  const { scored, also } = REVISIONS[revision];
  const score = scoredScenarios(revision).filter(passes).length;
  const extra = also.filter(passes).length;
  const fixture = `SDK ${sdk}${reusable ? ', reusable' : ''}`;
  console.log(`${fixture}, ${revision}: ${score}/${scored}, and ${extra}/${also.length} unscored`);
  if (score < scored || extra < also.length) process.exitCode = 1;

  function passes(scenario) {
    const checks = results.get(scenario) ?? [];
    const faults = checks.filter(({ status }) => status === 'FAILURE' || status === 'WARNING');
    for (const { id, errorMessage } of faults)
      console.error(`  ${scenario}, ${id}: ${errorMessage}`);
    const succeeded = checks.some(({ status }) => status === 'SUCCESS');
    if (!succeeded) console.error(`  ${scenario}: no check succeeded`);
    return succeeded && faults.length === 0;
  }
}

function scoredScenarios(revision) {
  const requirements = readFileSync(join(suite, `requirements/${revision}.yaml`), 'utf8');
  const [, serverList] = /^server:$(.*?)^client:$/ms.exec(requirements);
  return [...serverList.matchAll(/^ {2}- (\S+)$/gm)].map(([, name]) => name);
}
