import { z } from 'zod';
import { optionError, parseOptions, timerMs } from '../options.js';
import { EVENT_HEADER, TIMEOUT_HEADER } from './hook-headers.js';

/** Every harness runs the tool when its own time-out fires, so curl's has to fire first. */
const HARNESS_MARGIN_MS = 5000;
/** The harness is exiting, and Codex allows no more than 3 s. */
const END_TIMEOUT_MS = 2000;
const END_MARGIN_MS = 1000;

/** No end-of-turn event: when such a hook fails, the harness prompts the model without end. */
const EVENTS = {
  claude: { pre: 'PreToolUse', post: ['PostToolUse', 'PostToolUseFailure'] },
  codex: { pre: 'PreToolUse', post: ['PostToolUse'] },
  gemini: { pre: 'BeforeTool', post: ['AfterTool'] },
};

export type HarnessName = keyof typeof EVENTS;

export interface HookConfigOptions {
  /** Where `harnessGuard` is mounted, such as `https://example.com/hooks`. */
  url: string;
  /** The environment variable that holds the bearer token, on the harness's machine. */
  tokenEnv?: string;
  /** How long a hook waits. Keep it above the guard's `ruleTimeoutMs`. Default: 10 s. */
  timeoutMs?: number;
  /** Lets tools run when the guard cannot be reached. Default: false. */
  failOpen?: boolean;
}

export type HookHandler =
  | { type: 'command'; command: string; timeout: number; env?: Record<string, string> }
  | {
      type: 'http';
      url: string;
      timeout: number;
      headers: Record<string, string>;
      allowedEnvVars?: string[];
      onFailure?: 'block';
    };

export interface HookConfig {
  hooks: Record<string, { hooks: HookHandler[] }[]>;
}

const schema = z.strictObject({
  url: z
    .url({ protocol: /^https?$/, error: 'expected an http or https URL' })
    .transform((text) => new URL(text))
    .refine((url) => !url.username && !url.password, 'pass credentials with "tokenEnv"'),
  tokenEnv: z
    .string()
    .regex(/^[A-Z_][A-Z0-9_]*$/, 'expected the upper-case name of a variable, not its value')
    .optional(),
  timeoutMs: timerMs.min(1000).default(10_000),
  failOpen: z.boolean().default(false),
});

interface Hook {
  url: string;
  tokenEnv: string | undefined;
  headers: Record<string, string>;
  timeoutMs: number;
  marginMs: number;
  failsClosed: boolean;
}

/**
 * The settings that send a harness's hooks to `harnessGuard`.
 *
 * @example
 * const settings = hookConfig('claude', { url: 'https://example.com/hooks', tokenEnv: 'TEAM_TOKEN' });
 * await writeFile('.claude/settings.json', JSON.stringify(settings, null, 2));
 */
export function hookConfig(harness: HarnessName, options: HookConfigOptions): HookConfig {
  if (!Object.hasOwn(EVENTS, harness)) {
    throw optionError('hookConfig', `the harness must be one of ${Object.keys(EVENTS).join(', ')}`);
  }
  const { url: mount, tokenEnv, timeoutMs, failOpen } = parseOptions('hookConfig', schema, options);
  const { pre, post } = EVENTS[harness];
  const url = routeUrl(mount, harness);

  function handlerOf(event: string): HookHandler {
    const ends = event === 'SessionEnd';
    const hook: Hook = {
      url,
      tokenEnv,
      headers: event === pre ? { [TIMEOUT_HEADER]: String(timeoutMs) } : { [EVENT_HEADER]: event },
      timeoutMs: ends ? END_TIMEOUT_MS : timeoutMs,
      marginMs: ends ? END_MARGIN_MS : HARNESS_MARGIN_MS,
      failsClosed: event === pre && !failOpen,
    };
    // Claude Code runs no HTTP hook at the start of a session.
    if (harness === 'claude' && event !== 'SessionStart') return httpHandler(hook);
    return harness === 'gemini' ? geminiHandler(hook) : commandHandler(hook);
  }

  const events = ['SessionStart', pre, ...post, 'SessionEnd'];
  return {
    hooks: Object.fromEntries(events.map((event) => [event, [{ hooks: [handlerOf(event)] }]])),
  };
}

/** Encodes each character that a shell or Gemini's `$NAME` substitution would read. */
function routeUrl(mount: URL, harness: HarnessName): string {
  const path = `${mount.pathname.replace(/\/+$/, '')}/${harness}`;
  const encode = (character: string) => `%${character.charCodeAt(0).toString(16).toUpperCase()}`;
  return `${mount.origin}${path}${mount.search}`.replace(/[$`"'\\!]/g, encode);
}

function httpHandler({ url, tokenEnv, headers, timeoutMs, failsClosed }: Hook): HookHandler {
  return {
    type: 'http',
    url,
    timeout: Math.ceil(timeoutMs / 1000),
    headers: { ...headers, ...(tokenEnv && { Authorization: `Bearer $${tokenEnv}` }) },
    ...(tokenEnv && { allowedEnvVars: [tokenEnv] }),
    ...(failsClosed && { onFailure: 'block' }),
  };
}

function commandHandler(hook: Hook): HookHandler {
  const timeout = Math.ceil((hook.timeoutMs + hook.marginMs) / 1000);
  return { type: 'command', command: commandOf(hook), timeout };
}

/** Gemini may withhold a secret-looking variable from a hook, unless the hook's `env` has it. */
function geminiHandler(hook: Hook): HookHandler {
  const { tokenEnv, timeoutMs, marginMs } = hook;
  const env = tokenEnv && { env: { [tokenEnv]: `\${${tokenEnv}:-}` } };
  return { type: 'command', command: commandOf(hook), timeout: timeoutMs + marginMs, ...env };
}

function commandOf({ url, tokenEnv, headers, timeoutMs, failsClosed }: Hook): string {
  const curl = [
    // -q ignores the user's .curlrc, and -g leaves the brackets of an IPv6 address alone.
    `curl -q -gsSf --max-time ${timeoutMs / 1000} -H "content-type: application/json"`,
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
