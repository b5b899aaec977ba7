const RETRIES = 2;

/** Calls the server. A request with an idempotency key is safe to repeat, so it is retried. */
export async function api(method, path, body, headers = {}) {
  const init = {
    method,
    headers: { 'Content-Type': 'application/json', ...headers },
    body: body && JSON.stringify(body),
  };
  const response = await fetchRetrying(`api/${path}`, init, body?.idempotencyKey ? RETRIES : 0);
  const isJson = response.headers.get('Content-Type')?.includes('json');
  const data = isJson ? await response.json() : {};
  const { status } = response;
  if (!response.ok) throw Object.assign(new Error(data.detail ?? `HTTP ${status}`), { status });
  return { ...data, replayed: response.headers.has('Idempotent-Replayed') };
}

async function fetchRetrying(url, init, retries) {
  try {
    return await fetch(url, init);
  } catch (cause) {
    if (retries === 0) throw new Error('The server cannot be reached.', { cause });
    await new Promise((resolve) => setTimeout(resolve, 500));
    return fetchRetrying(url, init, retries - 1);
  }
}

/** Follows a session's events, giving each to the handler of its name. */
export function follow(sessionId, handlers, onState) {
  let source;
  let lastEventId = '';
  let timer;

  function open() {
    onState('connecting');
    // EventSource resumes by itself after a network error. A new one must be told where.
    source = new EventSource(`api/sessions/${sessionId}/events?lastEventId=${lastEventId}`);
    source.onopen = () => onState('live');
    source.onerror = () => {
      if (source.readyState === EventSource.CLOSED) drop(3000);
      else onState('connecting');
    };
    for (const [name, handler] of Object.entries(handlers)) {
      source.addEventListener(name, (event) => {
        lastEventId = event.lastEventId;
        handler(JSON.parse(event.data));
      });
    }
    source.addEventListener('end', () => close('ended'));
  }

  function close(state) {
    clearTimeout(timer);
    source.close();
    onState(state);
  }

  function drop(forMs, onReopen) {
    close('offline');
    timer = setTimeout(() => {
      onReopen?.();
      open();
    }, forMs);
  }

  open();
  return { close, drop };
}
