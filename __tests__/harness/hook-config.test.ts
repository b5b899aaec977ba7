import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import express from 'express';
import { hookConfig } from 'sessionward';
import { serve } from '../support/serve.js';
import { denialIn, fixture, guardedApp, PLAN } from './guarded-app.js';

const url = 'https://example.com/hooks/';
const handlerOf = (config, event) => config.hooks[event][0].hooks[0];

function run(program, args, { stdin = '', env } = {}) {
  return new Promise((resolve) => {
    const options = { env: { PATH: process.env.PATH, ...env } };
    const child = execFile(program, args, options, (_error, stdout, stderr) =>
      resolve({ status: child.exitCode, stdout, stderr }),
    );
    child.stdin.on('error', () => {}).end(stdin);
  });
}

function runHook(event, options, env) {
  const { command } = handlerOf(hookConfig('codex', options), event);
  const stdin = JSON.stringify(fixture(`codex/${event}.apply_patch`));
  return run('sh', ['-c', command], { stdin, env });
}

test.each([
  ['claude', ['PreToolUse', 'PostToolUse', 'PostToolUseFailure']],
  ['codex', ['PreToolUse', 'PostToolUse']],
  ['gemini', ['BeforeTool', 'AfterTool']],
])("hooks %s's start, end and tool events, and never the end of a turn", (harness, events) => {
  expect(Object.keys(hookConfig(harness, { url }).hooks)).toEqual([
    'SessionStart',
    ...events,
    'SessionEnd',
  ]);
});

test('gives Claude Code HTTP hooks, of which the pre-tool one fails closed', () => {
  const config = hookConfig('claude', { url, tokenEnv: 'TEAM_TOKEN' });
  expect(handlerOf(config, 'PreToolUse')).toEqual({
    type: 'http',
    url: 'https://example.com/hooks/claude',
    timeout: 10,
    headers: { Authorization: 'Bearer $TEAM_TOKEN', 'x-hook-timeout-ms': '10000' },
    allowedEnvVars: ['TEAM_TOKEN'],
    onFailure: 'block',
  });
  expect(handlerOf(config, 'PostToolUse').onFailure).toBeUndefined();
  expect(handlerOf(config, 'SessionStart').type).toBe('command');
  const open = hookConfig('claude', { url, failOpen: true });
  expect(handlerOf(open, 'PreToolUse').onFailure).toBeUndefined();
});

test("puts the harness's time-out, in its own unit, after curl's", () => {
  const command = expect.stringContaining('--max-time 30 ');
  const options = { url, timeoutMs: 30_000 };
  expect(handlerOf(hookConfig('codex', options), 'PreToolUse')).toMatchObject({
    command,
    timeout: 35,
  });
  expect(handlerOf(hookConfig('gemini', options), 'BeforeTool')).toMatchObject({
    command,
    timeout: 35_000,
  });
});

describe('the generated command', () => {
  test("prints the guard's answer, with the token from the environment", async () => {
    const token = `a'"$(exit)\`b\`\\`;
    const verifyToken = (given) => (given === token ? { principal: 'ann' } : null);
    const guard = await guardedApp({ gates: [PLAN], verifyToken });
    const { status, stdout } = await runHook(
      'PreToolUse',
      { url: guard.url, tokenEnv: 'T' },
      { T: token },
    );
    expect([status, denialIn(JSON.parse(stdout))]).toEqual([0, expect.stringContaining(PLAN.hint)]);
  });

  test.each([
    ['127.0.0.1', 'guard'],
    ['LocalHost', 'guard'],
    ['app.localhost', 'guard'],
    ['hooks.invalid', 'proxy'],
  ])('with a proxy in the environment, sends a hook for %s to the %s', async (host, receiver) => {
    const answering = (name) => serve(express().use((_req, res) => res.json({ name })));
    const [guard, proxy] = [await answering('guard'), await answering('proxy')];
    const options = { url: guard.replace('127.0.0.1', host), tokenEnv: 'T' };
    const { stdout } = await runHook('PreToolUse', options, {
      T: 't',
      http_proxy: proxy,
      ALL_PROXY: proxy,
    });
    expect(JSON.parse(stdout)).toEqual({ name: receiver });
  });

  test.each([
    ['[::1]', true],
    ['[::ffff:127.0.0.1]', true],
    ['127.1', true],
    ['0.0.0.0', true],
    ['127.example.com', false],
    ['localhost.example.com', false],
  ])('takes %s for this machine: %s', (host, local) => {
    const { command } = handlerOf(hookConfig('codex', { url: `http://${host}` }), 'PreToolUse');
    expect(command.includes('--noproxy')).toBe(local);
  });

  test('keeps every character of the URL as text', async () => {
    const path = '/a b/\'$(exit 9)"`x`;{1,2}!';
    const server = await serve(express().use((req, res) => res.json({ url: req.url })));
    const { stdout } = await runHook('PreToolUse', { url: `${server}${path}?q=$HOME&r=[1]` });
    expect(decodeURIComponent(JSON.parse(stdout).url)).toBe(`${path}/codex?q=$HOME&r=[1]`);
  });

  test.each([
    ['a 401', (res) => res.status(401).json({})],
    ['a redirect', (res) => res.redirect('/login')],
    ['a page', (res) => res.send('<p>Sign in')],
    ['a dropped connection', (res) => res.destroy()],
  ])('blocks on %s only before a tool, and not with failOpen', async (_, answer) => {
    const server = await serve(express().use((_req, res) => answer(res)));
    const blocked = { status: 2, stdout: '', stderr: expect.stringContaining('blocked') };
    const passed = { status: 0, stdout: '{}\n' };
    expect(await runHook('PreToolUse', { url: server })).toEqual(blocked);
    expect(await runHook('PreToolUse', { url: server, failOpen: true })).toMatchObject(passed);
    expect(await runHook('PostToolUse', { url: server })).toMatchObject(passed);
  });
});

test.each([
  ['aider', { url }, 'one of claude, codex, gemini'],
  ['codex', { url: 'localhost:3000/hooks' }, 'http or https URL'],
  ['codex', { url: 'https://ann:secret@example.com' }, '"tokenEnv"'],
  ['codex', { url, tokenEnv: 'A; rm' }, 'name of a variable'],
])('refuses %s with %j', (harness, options, message) => {
  expect(() => hookConfig(harness, options)).toThrow(message);
});

describe('sessionward hooks', () => {
  const cli = (...args) =>
    run(process.execPath, ['--import=tsx', join(__dirname, '../../lib/harness/cli.ts'), ...args]);

  test('prints the settings, and nothing else, on standard output', async () => {
    const flags = ['--token-env', 'T', '--timeout-ms', '20000', '--fail-open'];
    const { status, stdout, stderr } = await cli('hooks', 'codex', '--url', url, ...flags);
    const expected = hookConfig('codex', { url, tokenEnv: 'T', timeoutMs: 20_000, failOpen: true });
    expect([status, JSON.parse(stdout)]).toEqual([0, expected]);
    expect(stderr).toContain('trusted it in /hooks');
  });

  test('names a mistake, with the usage and no stack trace', async () => {
    const { status, stdout, stderr } = await cli('hooks', 'claude');
    expect([status, stdout]).toEqual([2, '']);
    expect(stderr).toMatch(/^sessionward: --url is required\n\nUsage/);
  });
});
