import assert from 'node:assert/strict';
import { once } from 'node:events';
import { Agent, request } from 'node:http';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

const MAX_HELD = 40;

/** The kinds of visit. Each takes a serial number, and checks every answer that it reads. */
export function trafficTo(port) {
  const agent = new Agent({ keepAlive: true });
  const held = [];

  function start(method, path, headers, body) {
    const all = { 'content-type': 'application/json', ...headers };
    return request({ host: '127.0.0.1', port, method, path, headers: all, agent })
      .on('error', () => {})
      .end(JSON.stringify(body));
  }
  async function send(...parts) {
    const [response] = await once(start(...parts), 'response');
    return { status: response.statusCode, headers: response.headers, text: await text(response) };
  }
  async function abort(afterMs, ...parts) {
    const sent = start(...parts).on('response', (response) => response.on('error', () => {}));
    await sleep(afterMs);
    sent.destroy();
  }
  /** Opens a stream and never reads it. The oldest such client vanishes. */
  async function hold(path, headers) {
    const [response] = await once(start('GET', path, headers), 'response');
    assert.equal(response.statusCode, 200);
    held.push(response.on('error', () => {}));
    if (held.length > MAX_HELD) held.shift().destroy();
  }

  const login = (serial) => ({ 'x-login': `user-${serial % 23}` });

  async function write(serial) {
    // Neighbours share a key, so only the owner tells their writes apart.
    const headers = { ...login(serial), 'idempotency-key': `key-${serial >> 4}` };
    const parts = ['POST', '/writes', headers, { serial, chunks: serial % 4 }];
    if (serial % 3 === 0) await abort(serial % 7, ...parts);
    for (const reply of await Promise.all([send(...parts), send(...parts)])) {
      assert.equal(reply.text.trim(), `${headers['x-login']} ${serial}`);
    }
  }

  async function flood(serial) {
    const headers = { ...login(serial), 'x-agent-id': `agent-${serial}` };
    const replies = await Promise.all(
      [1, 2, 3, 4, 5, 6].map(() => send('GET', '/search', headers)),
    );
    assert.equal(replies.filter(({ status }) => status === 429).length, 1);
  }

  async function hooks(serial) {
    const hook = async (user, hook_event_name, tool_name) => {
      const call = { tool_name, tool_input: { file_path: '/a' }, tool_use_id: tool_name };
      const body = { session_id: `s-${serial}`, hook_event_name, tool_response: [], ...call };
      return (await send('POST', '/hooks/claude', login(user), body)).text;
    };
    await hook(serial, 'PreToolUse', 'make_plan');
    await hook(serial, 'PostToolUse', 'make_plan');
    assert.equal(await hook(serial, 'PreToolUse', 'Write'), '{}');
    assert.match(await hook(serial + 1, 'PreToolUse', 'Write'), /"deny"/);
    if (serial % 3 === 0) await send('DELETE', `/sessions/s-${serial}`, login(serial));
  }

  const clientInfo = { name: 'soak', version: '1.0.0' };
  const accept = 'application/json, text/event-stream';
  const message = (method, params) => ({ jsonrpc: '2.0', id: 1, method, params });
  const whoami = (_meta) => message('tools/call', { name: 'whoami', arguments: {}, _meta });
  const expectOwn = ({ text }, { 'x-login': user }) =>
    assert.ok(text.includes(`"${user} ${user}"`), text);
  const earlierSessions = [];

  async function mcpSession(serial) {
    const path = `/mcp-${serial % 2 === 0}`;
    const hello = { protocolVersion: '2025-11-25', capabilities: {}, clientInfo };
    const opened = await send(
      'POST',
      path,
      { ...login(serial), accept },
      message('initialize', hello),
    );
    const headers = {
      ...login(serial),
      accept,
      'mcp-session-id': opened.headers['mcp-session-id'],
    };
    await send('POST', path, headers, { jsonrpc: '2.0', method: 'notifications/initialized' });
    if (serial % 3 === 0) await hold(path, headers);
    await abort(1, 'POST', path, headers, whoami());
    expectOwn(await send('POST', path, headers, whoami()), headers);
    const stolen = await send('POST', path, { ...headers, ...login(serial + 1) }, whoami());
    assert.equal(stolen.status, 404);

    // No client says goodbye. Each comes back once, when its server has long been closed.
    if (earlierSessions.push([path, headers]) <= 200) return;
    const earlier = earlierSessions.shift();
    expectOwn(await send('POST', ...earlier, whoami()), earlier[1]);
  }

  async function mcpStateless(serial) {
    const headers = {
      ...login(serial),
      accept,
      'x-agent-id': `agent-${serial}`,
      'mcp-protocol-version': '2026-07-28',
      'mcp-method': 'tools/call',
      'mcp-name': 'whoami',
    };
    const call = whoami({
      'io.modelcontextprotocol/protocolVersion': '2026-07-28',
      'io.modelcontextprotocol/clientInfo': clientInfo,
      'io.modelcontextprotocol/clientCapabilities': {},
    });
    const parts = ['POST', `/mcp-${serial % 2 === 0}`, headers, call];
    await abort(serial % 3, ...parts);
    expectOwn(await send(...parts), headers);
  }

  const stalledViewer = (serial) => hold('/events', login(serial));

  return {
    visits: [write, flood, hooks, mcpSession, write, mcpStateless, stalledViewer],
    /** Lets the open streams finish. It is the server that must end them. */
    async readHeldStreams() {
      await Promise.allSettled(held.map((response) => text(response)));
      agent.destroy();
    },
  };
}
