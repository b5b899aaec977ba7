#!/usr/bin/env node
import { parseArgs } from 'node:util';
import { dialectNamed, DIALECTS, type HarnessName } from './dialects/index.js';
import { hookConfig } from './hook-config.js';

const USAGE = `Usage: sessionward hooks <${DIALECTS.map(({ name }) => name).join('|')}> --url URL [options]

Prints the settings that send a harness's hooks to harnessGuard.

  --url URL          where harnessGuard is mounted
  --token-env NAME   the environment variable that holds the bearer token
  --timeout-ms N     how long a hook waits (default: 10000)
  --fail-open        let tools run when the guard cannot be reached

They belong in the harness's settings file:

${DIALECTS.map(({ name, settingsFile }) => `  ${name.padEnd(19)}${settingsFile}`).join('\n')}`;

function main(): void {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      url: { type: 'string' },
      'token-env': { type: 'string' },
      'timeout-ms': { type: 'string' },
      'fail-open': { type: 'boolean' },
      help: { type: 'boolean', short: 'h' },
    },
  });
  if (values.help) return console.log(USAGE);

  const [command, harness, ...extra] = positionals.map((word) => word.toLowerCase());
  if (command !== 'hooks' || harness === undefined || extra.length > 0) {
    throw new Error('expected "hooks" and the name of one harness');
  }
  if (values.url === undefined) throw new Error('--url is required');
  const config = hookConfig(harness as HarnessName, {
    url: values.url,
    tokenEnv: values['token-env'],
    timeoutMs: values['timeout-ms'] === undefined ? undefined : Number(values['timeout-ms']),
    failOpen: values['fail-open'],
  });
  console.log(JSON.stringify(config, null, 2));
  const note = dialectNamed(harness)?.setupNote;
  if (note) console.error(note);
}

try {
  main();
} catch (error) {
  console.error(`sessionward: ${(error as Error).message}\n\n${USAGE}`);
  process.exitCode = 2;
}
