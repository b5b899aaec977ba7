import { EventSourceParserStream } from 'eventsource-parser/stream';

export const HELLO = {
  protocolVersion: '2025-11-25',
  capabilities: { elicitation: { form: {} } },
  clientInfo: { name: 'wire', version: '1' },
};

export const rpc = (method, params, id = 1) => ({ jsonrpc: '2.0', id, method, params });
export const notification = (method, params) => ({ jsonrpc: '2.0', method, params });
export const toolCall = (name, value, _meta, id) =>
  rpc('tools/call', { name, arguments: { value }, _meta }, id);

export function post(url, body, headers, signal) {
  return fetch(url, {
    method: 'POST',
    headers: {
      'Content-Type': 'application/json',
      Accept: 'application/json, text/event-stream',
      ...headers,
    },
    body: typeof body === 'string' ? body : JSON.stringify(body),
    signal,
  });
}

export const initialize = (url, headers, hello = HELLO) =>
  post(url, rpc('initialize', hello), headers);

/** The status and the stable code of a refusal. */
export async function refusalOf(pending) {
  const response = await pending;
  return [response.status, (await response.json()).error?.data?.code];
}

/** The answer to one request. A call that takes a moment is answered on a stream. */
export async function answerOf(pending) {
  const response = await pending;
  if (response.headers.get('content-type') !== 'text/event-stream') return response.json();
  return (await eventsOf(response).rest()).at(-1);
}

export async function textOf(pending) {
  return (await answerOf(pending)).result.content[0].text;
}

/** Reads an SSE response one JSON-RPC message at a time. `next` gives undefined at its end. */
export function eventsOf(response) {
  const reader = response.body
    .pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream())
    .getReader();
  const stream = {
    response,
    lastEventId: undefined,
    async next() {
      const { value } = await reader.read();
      if (!value) return undefined;
      stream.lastEventId = value.id;
      return value.data ? JSON.parse(value.data) : stream.next();
    },
    async rest() {
      const messages = [];
      for (let message; (message = await stream.next());) messages.push(message);
      return messages;
    },
    drop: () => reader.cancel(),
  };
  return stream;
}

/** Speaks for a session. `at` gives the same session on another URL, or with other headers. */
export function sessionAt(url, id, given = {}) {
  const headers = { 'Mcp-Session-Id': id, ...given };
  const send = (body, signal) => post(url, body, headers, signal);
  const get = (more) =>
    fetch(url, { headers: { Accept: 'text/event-stream', ...headers, ...more } });
  return {
    id,
    send,
    get,
    at: (other, otherHeaders = given) => sessionAt(other, id, otherHeaders),
    ask: (method, params) => answerOf(send(rpc(method, params))),
    call: (name, value, meta) => textOf(send(toolCall(name, value, meta))),
    whoami: async (meta) => JSON.parse(await textOf(send(toolCall('whoami', undefined, meta)))),
    status: async () => (await send(toolCall('echo'))).status,
    pair: (token) =>
      textOf(send(rpc('tools/call', { name: 'connect_session', arguments: { token } }))),
    listen: async (lastEventId) =>
      eventsOf(await get(lastEventId && { 'Last-Event-ID': lastEventId })),
    delete: () => fetch(url, { method: 'DELETE', headers }),
  };
}

export async function open(url, headers, hello) {
  const response = await initialize(url, headers, hello);
  const body = await response.json();
  if (!body.result) throw new Error(`initialize failed: ${JSON.stringify(body)}`);
  const session = sessionAt(url, response.headers.get('mcp-session-id'), headers);
  await session.send(notification('notifications/initialized'));
  return { ...session, handshake: body.result };
}

/** Posts a request of the stateless era. */
export function stateless(url, request, { headers, client, signal } = {}) {
  const sent = statelessRequest(request, client);
  return post(url, sent.body, { ...sent.headers, ...headers }, signal);
}

export function statelessRequest(request, client = 'wire') {
  const { method, params } = request;
  const _meta = {
    'io.modelcontextprotocol/protocolVersion': '2026-07-28',
    'io.modelcontextprotocol/clientInfo': { name: client, version: '1' },
    'io.modelcontextprotocol/clientCapabilities': {},
    ...params?._meta,
  };
  const name = params?.name ?? params?.uri;
  const headers = {
    'Mcp-Protocol-Version': '2026-07-28',
    'Mcp-Method': method,
    ...(name && { 'Mcp-Name': name }),
  };
  return { headers, body: { ...request, params: { ...params, _meta } } };
}
