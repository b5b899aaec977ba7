const TIMEOUT_MS = 10_000;
const RETRIES = 2;
const RETRY_MS = 500;

/** The request may or may not have reached the server. */
export class NoAnswer extends Error {
  message = 'No answer came from the server. It is safe to try again.';
}

/** Calls the server. A refusal is thrown with its `status`, `code` and `retryAt`. */
export async function api(method, path, body, headers = {}) {
  let response, data;
  try {
    response = await fetch(`api/${path}`, {
      method,
      headers: { 'Content-Type': 'application/json', ...headers },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const isJson = response.headers.get('Content-Type')?.includes('json');
    data = isJson ? await response.json() : {};
  } catch {
    throw new NoAnswer();
  }
  if (response.ok) return { ...data, replayed: response.headers.has('Idempotent-Replayed') };

  const { status } = response;
  // An error with no code is a proxy's, which cannot say what the server did.
  if (status >= 500 && !data.code) throw new NoAnswer();
  const retryAt = Date.now() + 1000 * response.headers.get('Retry-After');
  const error = new Error(data.detail ?? `The request was refused with status ${status}.`);
  throw Object.assign(error, { status, code: data.code, retryAt });
}

/** The key of each write that is not yet known to have arrived, by its path and body. */
const keys = new Map();
const nameOf = (path, body) => JSON.stringify([path, body]);

export const isUnsettled = (path, body) => keys.has(nameOf(path, body));

/** Makes a write once. However often it is tried, it keeps its key until an answer settles it. */
export async function write(path, body = {}) {
  const name = nameOf(path, body);
  if (!keys.has(name)) keys.set(name, crypto.randomUUID());
  const keyed = { ...body, idempotencyKey: keys.get(name) };
  for (let retries = RETRIES; ; retries--) {
    try {
      const answer = await api('POST', path, keyed);
      keys.delete(name);
      return answer;
    } catch (error) {
      // Only these rule out that an earlier try is still on its way to running.
      if ([400, 404, 410, 413].includes(error.status)) keys.delete(name);
      const passing = error instanceof NoAnswer || error.code === 'shutting_down';
      if (!passing || retries === 0) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}
