/** What a user and a harness send to the app. `nextUrl` picks the instance for each request. */
export function clientOf(nextUrl) {
  function send(path, { headers, ...init }) {
    const all = new Headers(headers);
    if (!all.has('x-test-login')) all.set('x-test-login', 'ann');
    return fetch(nextUrl() + path, { ...init, headers: all });
  }

  async function post(path, body = {}, headers = {}) {
    const response = await send(path, {
      method: 'POST',
      headers: { 'content-type': 'application/json', ...headers },
      body: JSON.stringify(body),
    });
    const text = await response.text();
    const { ok, status } = response;
    const json = /json/.test(response.headers.get('content-type')) ? JSON.parse(text) : undefined;
    return { ok, status, headers: Object.fromEntries(response.headers), text, body: json };
  }

  return {
    send,
    post,
    prompt: (key, body, session = 's') =>
      post(`/sessions/${session}/input`, body, { 'idempotency-key': key }),
    search: (agent, session = 's') =>
      post('/search', {}, { 'x-session-id': session, 'x-agent-id': agent }),
    hook: async (route, event) =>
      (await post(`/hooks/${route}`, { session_id: 's', ...event })).body,
  };
}
