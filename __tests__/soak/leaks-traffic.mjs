import assert from 'node:assert/strict';
import { text } from 'node:stream/consumers';
import { clientOf, hook, openSession, sessionCall, statelessCall } from './client.mjs';

const MAX_HELD = 40;

/** The kinds of visit. Each takes a serial number, and checks every answer that it reads. */
export function trafficTo(port) {
  const { open, send, abort, close } = clientOf(port);
  const held = [];

  /** Opens a stream and never reads it. The oldest such client vanishes. */
  async function hold(path, headers) {
    const response = await open('GET', path, headers);
    assert.equal(response.statusCode, 200);
    if (held.push(response) > MAX_HELD) held.shift().destroy();
  }

  const login = (serial) => ({ 'x-login': `user-${serial % 23}` });
  const jobOf = (serial) => ({ serial, chunks: (serial >> 3) % 4, chunkBytes: 20_000 });
  const expectReceipt = (reply, serial) =>
    assert.equal(reply.text.split('|').at(-1), `${login(serial)['x-login']} ${serial}`);

  async function write(serial) {
    // Neighbours share a key, so only the owner tells their writes apart.
    const headers = { ...login(serial), 'idempotency-key': `key-${serial >> 4}` };
    const parts = ['POST', '/writes', headers, jobOf(serial)];
    if (serial % 3 === 0) await abort(serial % 7, ...parts);
    for (const reply of await Promise.all([send(...parts), send(...parts)])) {
      expectReceipt(reply, serial);
    }
  }

  async function turn(serial) {
    const path = `/sessions/t-${serial}/turn`;
    const first = await open('POST', path, login(serial), jobOf(serial));
    first.destroy();
    const resumed = await send('GET', `${path}?turn=${first.headers['turn-id']}`, login(serial));
    expectReceipt(resumed, serial);
  }

  async function flood(serial) {
    const headers = { ...login(serial), 'x-agent-id': `agent-${serial}` };
    const replies = await Promise.all(
      [1, 2, 3, 4, 5, 6].map(() => send('GET', '/search', headers)),
    );
    assert.equal(replies.filter(({ status }) => status === 429).length, 1);
  }

  async function hooks(serial) {
    const answer = async (user, ...event) =>
      (await send(...hook(login(user), `s-${serial}`, ...event))).text;
    await answer(serial, 'PreToolUse', 'make_plan');
    await answer(serial, 'PostToolUse', 'make_plan');
    assert.equal(await answer(serial, 'PreToolUse', 'Write'), '{}');
    assert.match(await answer(serial + 1, 'PreToolUse', 'Write'), /"deny"/);
    if (serial % 3 === 0) await send('DELETE', `/sessions/s-${serial}`, login(serial));
  }

  const routerOf = (serial) => `/mcp-${(serial >> 3) % 2 === 0}`;
  const expectOwn = ({ text }, { 'x-login': user }) =>
    assert.ok(text.includes(`"${user} ${user} "`), text);
  const earlierSessions = [];

  async function mcpSession(serial) {
    const path = routerOf(serial);
    const headers = await openSession(send, path, login(serial));
    if (serial % 3 === 0) await hold(path, headers);
    await abort(1, ...sessionCall(path, headers));
    expectOwn(await send(...sessionCall(path, headers)), headers);
    const stolen = await send(...sessionCall(path, { ...headers, ...login(serial + 1) }));
    assert.equal(stolen.status, 404);

    // No client says goodbye. Each comes back once, when its server has long been closed.
    if (earlierSessions.push([path, headers]) <= 200) return;
    const earlier = earlierSessions.shift();
    expectOwn(await send(...sessionCall(...earlier)), earlier[1]);
  }

  async function mcpStateless(serial) {
    const headers = { ...login(serial), 'x-agent-id': `agent-${serial}` };
    const parts = statelessCall(routerOf(serial), headers);
    await abort(serial % 3, ...parts);
    expectOwn(await send(...parts), headers);
  }

  const stalledViewer = (serial) => hold('/events', login(serial));

  return {
    visits: [write, flood, hooks, mcpSession, write, mcpStateless, turn, stalledViewer],
    /** Lets the open streams finish. It is the server that must end them. */
    async readHeldStreams() {
      await Promise.allSettled(held.map((response) => text(response)));
      close();
    },
  };
}
