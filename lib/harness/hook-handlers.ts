import type { Phase } from './dialects/dialect.js';

/** Names the event of a generated hook, for when its body is not read. */
export const EVENT_HEADER = 'x-hook-event';

/** How long a generated pre-tool hook waits for its answer. */
export const TIMEOUT_HEADER = 'x-hook-timeout-ms';

/** In a pre-tool event, this field asks only whether the hook reaches the guard. */
export const PROBE_FIELD = 'sessionward_probe';

export interface Probe {
  [PROBE_FIELD]: { ruleTimeoutMs: number; dryRun: boolean };
}

/** As `URL` writes them. The unspecified addresses lead to this machine too. */
const LOOPBACK_HOST =
  /(?:^|\.)localhost\.?$|^(?:127\.[\d.]+|0\.0\.0\.0|\[::(?:1?|ffff:7f..:\w+)\])$/;

/** What one generated hook has to do, which a dialect turns into its harness's settings. */
export interface Hook {
  phase: Phase;
  url: string;
  tokenEnv: string | undefined;
  headers: Record<string, string>;
  timeoutMs: number;
  /** How much longer than curl the harness waits. */
  marginMs: number;
  failsClosed: boolean;
}

export type HookHandler =
  | CommandHandler
  | {
      type: 'http';
      url: string;
      timeout: number;
      headers: Record<string, string>;
      allowedEnvVars?: string[];
      onFailure?: 'block';
    };

export interface CommandHandler {
  type: 'command';
  command: string;
  timeout: number;
  env?: Record<string, string>;
  failClosed?: true;
}

/** The settings of Claude Code, Codex and Gemini CLI, in which each event has groups of hooks. */
export interface HookConfig {
  hooks: Record<string, { hooks: HookHandler[] }[]>;
}

/** The settings of Copilot CLI and Cursor. */
export interface FlatHookConfig {
  version: 1;
  hooks: Record<string, CommandHandler[]>;
}

export function eachHook<T>(hooks: Record<string, Hook>, make: (hook: Hook) => T) {
  return Object.fromEntries(Object.entries(hooks).map(([event, hook]) => [event, make(hook)]));
}

export function grouped(handlerOf: (hook: Hook) => HookHandler) {
  return (hooks: Record<string, Hook>): HookConfig => ({
    hooks: eachHook(hooks, (hook) => [{ hooks: [handlerOf(hook)] }]),
  });
}

export function flat(handlerOf: (hook: Hook) => CommandHandler) {
  return (hooks: Record<string, Hook>): FlatHookConfig => ({
    version: 1,
    hooks: eachHook(hooks, (hook) => [handlerOf(hook)]),
  });
}

export function commandHandler(hook: Hook): CommandHandler {
  const timeout = Math.ceil((hook.timeoutMs + hook.marginMs) / 1000);
  return { type: 'command', command: curlCommand(hook), timeout };
}

export function curlCommand({ url, tokenEnv, headers, timeoutMs, failsClosed }: Hook): string {
  const curl = [
    // -q ignores the user's .curlrc, and -g leaves the brackets of an IPv6 address alone.
    `curl -q -gsSf --max-time ${timeoutMs / 1000} -H "content-type: application/json"`,
    // curl would hand even a loopback request, and its token, to a proxy that the environment names.
    ...(LOOPBACK_HOST.test(new URL(url).hostname) ? ['--noproxy "*"'] : []),
    ...Object.entries(headers).map(([name, value]) => `-H "${name}: ${value}"`),
    ...(tokenEnv ? ['-H @/dev/fd/3'] : []),
    `--data-binary @- "${url}"`,
    ...(tokenEnv ? ['3<<END'] : []),
  ].join(' ');
  const otherwise = failsClosed
    ? '{ echo "The sessionward server gave no decision, so this call is blocked." >&2; exit 2; }'
    : 'echo "{}"';
  // A here-document keeps the token out of the process list. It is read with printenv because
  // Gemini would paste a `$NAME` into the command as code.
  const token = tokenEnv ? `\nAuthorization: Bearer $(printenv ${tokenEnv})\nEND\n` : '';
  // To curl, a redirect to a login page is a success; grep takes only a JSON object for an answer.
  return `sh -c '${curl} | grep -a "^{.*}" || ${otherwise}${token}'`;
}
