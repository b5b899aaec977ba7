import assert from 'node:assert/strict';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { createParser } from 'eventsource-parser';
import { clientOf, hook, openSession, sessionCall, statelessCall } from './client.mjs';

/** Longer than any lease, so that a client which is still refused then is refused for good. */
const PATIENCE_MS = 30_000;
export const REFUSED_FOR_GOOD = 'The client was told to retry until it gave up.';

/**
 * The kinds of visit, by clients that retry only what the manual tells them to. Each takes a serial
 * number, checks what it reads, and returns the receipt of its side effect if it has one.
 */
export function trafficTo(port) {
  const client = clientOf(port);
  const login = (id) => ({ 'x-login': `user-${id % 17}` });
  /** Long enough that every shutdown finds work of each kind running. */
  const lengthMs = (id) => 400 + ((id * 7919) % 900);

  /** A refusal with `Retry-After` says that the request did not run. */
  async function open(...parts) {
    for (const deadline = Date.now() + PATIENCE_MS; ;) {
      const response = await client.open(...parts);
      if (!response.headers['retry-after']) return response;
      response.resume();
      assert.ok(Date.now() < deadline, REFUSED_FOR_GOOD);
      await sleep(200);
    }
  }
  /** `cut` says that the body broke off. */
  async function send(...parts) {
    const response = await open(...parts);
    const reply = { status: response.statusCode, headers: response.headers, text: '', cut: false };
    try {
      for await (const chunk of response) reply.text += chunk;
    } catch {
      reply.cut = true;
    }
    return reply;
  }

  const jobOf = (id, kind, chunks) => {
    return { id, kind, chunks, chunkBytes: 100, pauseMs: lengthMs(id) / (chunks + 1) };
  };
  function receiptIn(text, { id, chunks, chunkBytes }) {
    const streamed = Array.from({ length: chunks }, (_, n) => String(n).padEnd(chunkBytes));
    const start = `${streamed.join('')}|${login(id)['x-login']} `;
    assert.equal(text.slice(0, -36), start, `Not the whole answer: ${text.slice(-300)}`);
    return text.slice(-36);
  }

  const keyedWrite = (id) => {
    const job = jobOf(id, 'write', id % 2 === 0 ? 0 : 8);
    return ['POST', '/writes', { ...login(id), 'idempotency-key': `key-${id}` }, job];
  };
  /** A duplicate that only follows the answer is cut off by a shutdown, and asks again. */
  async function replay(id) {
    const parts = keyedWrite(id);
    let reply = await send(...parts);
    for (let attempt = 1; reply.cut && attempt < 4; attempt += 1) reply = await send(...parts);
    return receiptIn(reply.text, parts[3]);
  }

  async function write(id) {
    const parts = keyedWrite(id);
    if (id % 3 === 0) return receiptIn((await send(...parts)).text, parts[3]);
    if (id % 3 === 1) await client.abort(150, ...parts);
    const [one, other] = await Promise.all([replay(id), replay(id)]);
    assert.equal(one, other);
    return one;
  }

  async function turn(id) {
    const job = jobOf(id, 'turn', 12);
    const path = `/sessions/s-${id}/turn`;
    if (id % 2 === 0) return receiptIn((await send('POST', path, login(id), job)).text, job);

    const first = await open('POST', path, login(id), job);
    let text = String((await once(first, 'data'))[0]);
    first.destroy();
    assert.equal(first.statusCode, 200, text);
    for (let cut = true, attempt = 0; cut && attempt < 4; attempt += 1) {
      const query = `?turn=${first.headers['turn-id']}&offset=${text.length}`;
      const rest = await send('GET', path + query, login(id));
      text += rest.text;
      ({ cut } = rest);
    }
    return receiptIn(text, job);
  }

  /** Never retried: a harness runs the tool when its hook fails. */
  async function hooks(id) {
    const answer = async (...event) => {
      const { status, text } = await client.send(...hook(login(id), `s-${id}`, ...event));
      assert.equal(status, 200, text);
      return text;
    };
    assert.match(await answer('PreToolUse', 'Write'), /"deny"/);
    await answer('PreToolUse', 'make_plan');
    await sleep(lengthMs(id) / 4);
    await answer('PostToolUse', 'make_plan');
    assert.equal(await answer('PreToolUse', 'Write'), '{}');
  }

  async function toolResult(call) {
    const { status, text } = await send(...call);
    const receipt = /"text":"user-\d+ user-\d+ ([\w-]{36})"/.exec(text)?.[1];
    assert.ok(receipt, `No result: ${status} ${text}`);
    return receipt;
  }

  /** Each user's one session lasts through the whole trial. */
  const sessions = new Map();
  async function mcpSession(id) {
    const name = login(id)['x-login'];
    if (!sessions.has(name)) sessions.set(name, openSession(send, '/mcp', login(id)));
    return toolResult(sessionCall('/mcp', await sessions.get(name), jobOf(id, 'mcpSession', 0)));
  }

  const mcpStateless = (id) =>
    toolResult(statelessCall('/mcp', login(id), jobOf(id, 'mcpStateless', 0)));

  /** Follows the shared stream as an EventSource does, and collects its events. */
  function followNews() {
    const news = { events: [], connections: 0, following: true };
    const headers = { accept: 'text/event-stream' };
    const onEvent = ({ id, event, data }) => {
      headers['last-event-id'] = id;
      news.events.push({ event, data: JSON.parse(data) });
    };
    void (async () => {
      for (; news.following; await sleep(50)) {
        const parser = createParser({ onEvent });
        news.connections += 1;
        try {
          for await (const chunk of await client.open('GET', '/news', headers)) {
            parser.feed(String(chunk));
          }
        } catch {
          // An EventSource reconnects after a cut too.
        }
      }
    })();
    return news;
  }

  const visits = { write, turn, hooks, mcpSession, mcpStateless };
  return { visits, replay, followNews, close: client.close };
}
