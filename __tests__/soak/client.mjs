import { once } from 'node:events';
import { Agent, request } from 'node:http';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

/** A request is its method, path, headers and body. A body that is no Buffer goes as JSON. */
export function clientOf(port) {
  // With a timeout, the agent drops an idle connection before the server does.
  const agent = new Agent({ keepAlive: true, timeout: 600_000 });

  function start(method, path, headers, body) {
    const all = { 'content-type': 'application/json', ...headers };
    return request({ host: '127.0.0.1', port, method, path, headers: all, agent })
      .on('error', () => {})
      .end(Buffer.isBuffer(body) ? body : JSON.stringify(body));
  }
  /** Resolves to the response, unread. */
  async function open(...parts) {
    const [response] = await once(start(...parts), 'response');
    return response.on('error', () => {});
  }
  async function send(...parts) {
    const response = await open(...parts);
    return { status: response.statusCode, headers: response.headers, text: await text(response) };
  }
  async function abort(afterMs, ...parts) {
    const sent = start(...parts).on('response', (response) => response.on('error', () => {}));
    await sleep(afterMs);
    sent.destroy();
  }
  return { start, open, send, abort, close: () => agent.destroy() };
}

export function hook(headers, session_id, hook_event_name, tool_name, more) {
  const call = { tool_name, tool_input: { file_path: '/a' }, tool_use_id: tool_name };
  const body = { session_id, hook_event_name, tool_response: [], ...call, ...more };
  return ['POST', '/hooks/claude', headers, body];
}

const accept = 'application/json, text/event-stream';
const clientInfo = { name: 'soak', version: '1.0.0' };
let requestId = 0;
const message = (method, params) => ({ jsonrpc: '2.0', id: ++requestId, method, params });

/** Returns the headers of the session's requests, or undefined if it was refused. */
export async function openSession(send, path, login, capabilities = {}) {
  const hello = message('initialize', { protocolVersion: '2025-11-25', capabilities, clientInfo });
  const opened = await send('POST', path, { ...login, accept }, hello);
  if (opened.status !== 200) return undefined;
  const headers = { ...login, accept, 'mcp-session-id': opened.headers['mcp-session-id'] };
  await send('POST', path, headers, { jsonrpc: '2.0', method: 'notifications/initialized' });
  return headers;
}

export function sessionCall(path, headers, job = {}) {
  return ['POST', path, headers, message('tools/call', { name: 'work', arguments: job })];
}

export function statelessCall(path, login, job = {}) {
  const headers = { ...login, 'mcp-name': 'work' };
  return stateless(path, headers, 'tools/call', { name: 'work', arguments: job });
}

export function statelessListen(path, login) {
  const notifications = { toolsListChanged: true };
  return stateless(path, login, 'subscriptions/listen', { notifications });
}

function stateless(path, given, method, params) {
  const headers = { ...given, accept, 'mcp-protocol-version': '2026-07-28', 'mcp-method': method };
  const _meta = {
    'io.modelcontextprotocol/protocolVersion': '2026-07-28',
    'io.modelcontextprotocol/clientInfo': clientInfo,
    'io.modelcontextprotocol/clientCapabilities': {},
  };
  return ['POST', path, headers, message(method, { ...params, _meta })];
}

/** Runs `visit` for each number below `count`, in so many lanes at once. */
export async function inLanes(lanes, count, visit) {
  let next = 0;
  const lane = async () => {
    while (next < count) await visit(next++);
  };
  await Promise.all(Array.from({ length: lanes }, lane));
}
