import { execFile } from 'node:child_process';
import { isObject, type Payload } from '../dialects/dialect.js';

/** What came back through a hook. `curl` words its faults, and the HTTP hook follows it. */
export type Reply =
  | { type: 'answer'; text: string }
  | { type: 'status'; status: number }
  | { type: 'timeout' }
  | { type: 'failure'; cause: string };

/** Sends a payload the way that the harness would. */
export function sendThrough(hook: Payload, payload: object, timeoutMs: number): Promise<Reply> {
  const body = JSON.stringify(payload);
  const { command } = hook;
  return typeof command === 'string' ? run(command, body, timeoutMs) : post(hook, body, timeoutMs);
}

function run(command: string, body: string, timeout: number): Promise<Reply> {
  return new Promise((resolve) => {
    const child = execFile('sh', ['-c', command], { timeout }, (error, stdout, stderr) => {
      const [fault, code] = /^curl: \((\d+)\).*/m.exec(stderr) ?? [];
      if (error?.killed || code === '28') resolve({ type: 'timeout' });
      else if (code === '22') resolve({ type: 'status', status: Number(/\d{3}\b/.exec(fault!)) });
      else if (fault) resolve({ type: 'failure', cause: fault });
      else resolve({ type: 'answer', text: stdout });
    });
    child.stdin?.on('error', () => {}).end(body);
  });
}

async function post(hook: Payload, body: string, timeoutMs: number): Promise<Reply> {
  // Claude Code fills in only the variables that the hook lists.
  const allowed: unknown[] = Array.isArray(hook.allowedEnvVars) ? hook.allowedEnvVars : [];
  const fill = (_: string, name: string) => (allowed.includes(name) && process.env[name]) || '';
  const headers: Record<string, string> = { 'content-type': 'application/json' };
  for (const [name, value] of Object.entries(isObject(hook.headers) ? hook.headers : {})) {
    headers[name] = String(value).replace(/\$\{?(\w+)\}?/g, fill);
  }
  try {
    const signal = AbortSignal.timeout(timeoutMs);
    const request = { method: 'POST', headers, body, signal, redirect: 'manual' } as const;
    const response = await fetch(String(hook.url), request);
    const text = await response.text();
    return response.ok ? { type: 'answer', text } : { type: 'status', status: response.status };
  } catch (error) {
    const { name, cause } = error as Error & { cause?: NodeJS.ErrnoException };
    if (name === 'TimeoutError') return { type: 'timeout' };
    // The error's own message may quote a header, and so the token.
    return { type: 'failure', cause: cause?.message || cause?.code || 'a bad URL or header' };
  }
}
