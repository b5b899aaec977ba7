import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { DRIVERS } from './drivers/index.mjs';
import { sandbox } from './sandbox.mjs';
import { scriptedModel } from './scripted-model.mjs';

const CLI = join(import.meta.dirname, '../../../dist/harness/cli.js');
const TIME_LIMIT_MS = 120_000;
const PROMPT = 'Do the main task.';
const TOKEN_ENV = 'TEAM_TOKEN';

export const HARNESSES = Object.keys(DRIVERS);

/**
 * Runs one real harness to its end, and gives what its model saw.
 *
 * `turns(tools, project)` is the main script, and `subagents` likewise maps more prompts to theirs.
 * With `hooksUrl` the harness gets the hooks of `sessionward install`, given `hookFlags`.
 * `mcpUrl` is its MCP server, `app`. It presents `token` to both.
 */
export async function drive(t, harness, options) {
  const { turns, subagents, hooksUrl, hookFlags = [], mcpUrl, token } = options;
  const driver = DRIVERS[harness];
  const { home, project, env } = sandbox(harness);
  const scripts = { [PROMPT]: turns(driver.tools, project), ...subagents?.(driver.tools, project) };
  const { url: modelUrl, conversations } = await scriptedModel(t, scripts);

  const tokenEnv = token && TOKEN_ENV;
  const setting = { home, project, modelUrl, mcp: mcpUrl && { url: mcpUrl, tokenEnv } };
  const variables = { ...env, ...driver.configure(setting), [TOKEN_ENV]: token };
  if (hooksUrl) {
    const flags = [`--url=${hooksUrl}`, ...hookFlags];
    if (token) flags.push(`--token-env=${tokenEnv}`);
    if (driver.userSettings) flags.push(`--file=${join(home, driver.userSettings)}`);
    const args = [CLI, 'install', harness, ...flags];
    execFileSync(process.execPath, args, { cwd: project, stdio: 'pipe' });
    await driver.trustHooks?.(project, variables);
  }

  const child = spawn(driver.program, driver.args(PROMPT, setting), {
    cwd: project,
    env: variables,
    stdio: ['ignore', 'pipe', 'pipe'],
    detached: true,
  });
  const limit = setTimeout(() => process.kill(-Number(child.pid), 'SIGKILL'), TIME_LIMIT_MS);
  let output = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
  const [status] = await once(child, 'close').finally(() => clearTimeout(limit));

  assert.equal(status, 0, `${harness} failed:\n${output}`);
  assert.ok(conversations[PROMPT], `${harness} never called its model:\n${output}`);
  return { ...conversations[PROMPT], conversations, project };
}
