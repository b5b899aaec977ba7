import { EventEmitter, once } from 'node:events';
import { request } from 'node:http';
import express from 'express';
import { idempotencyKey } from 'sessionward';
import { testLogin, testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';

/** Starts a request. `response` is its head, and `done` its whole answer. */
export function start(url, { key = 'k', body = { n: 1 }, method = 'POST', headers = {} } = {}) {
  const req = request(url, {
    method,
    agent: false,
    headers: {
      'Content-Type': 'application/json',
      ...(key !== null && { 'Idempotency-Key': key }),
      ...headers,
    },
  });
  const chunks = [];
  const received = new EventEmitter();
  const response = once(req, 'response').then(([res]) => res);
  const done = response.then(async (res) => {
    for await (const chunk of res) received.emit('chunk', chunks.push(chunk));
    const bytes = Buffer.concat(chunks);
    const text = bytes.toString();
    const problem = res.headers['content-type'] === 'application/problem+json';
    const { statusCode: status, statusMessage: phrase, headers } = res;
    const replayed = headers['idempotent-replayed'] === 'true';
    const code = problem ? JSON.parse(text).code : undefined;
    return { status, phrase, headers, bytes, text, replayed, code };
  });
  req.on('error', () => {});
  done.catch(() => {});
  if (body !== null) {
    const bytes = Buffer.from(
      Buffer.isBuffer(body) || typeof body === 'string' ? body : JSON.stringify(body),
    );
    req.setHeader('Content-Length', bytes.length).end(bytes);
  }
  const until = async (text) => {
    while (!Buffer.concat(chunks).includes(text)) await once(received, 'chunk');
  };
  return { req, response, done, until };
}

/** Resolves once `condition` holds, which is checked at each turn of the event loop. */
export async function eventually(condition) {
  const deadline = performance.now() + 19_000;
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`It never held: ${String(condition)}`);
    await new Promise(setImmediate);
  }
}

/**
 * An app with one guard. By default its handler answers with the number of its run; with
 * `handler: null` it leaves each response to the test.
 */
export async function guardedApp({
  before = [express.json({ limit: '10mb' })],
  after = [],
  handler = (_req, res, run) => res.status(201).json({ run }),
  store,
  now,
  identify,
  ...options
} = {}) {
  const context = testRegistry({ store, identify, ...(now && { now }) });
  const guard = idempotencyKey({ registry: context.registry, ...options });
  const runs = [];
  const arrivals = [];
  const app = express().set('env', 'test');
  app.use(testLogin, ...before, (_req, res, next) => {
    arrivals.push(res);
    next();
  });
  app.use(guard, ...after, (req, res, next) => {
    runs.push({ req, res, next });
    return handler?.(req, res, runs.length);
  });
  const url = await serve(app);
  const begin = ({ path = '/write', ...rest } = {}) => start(url + path, rest);

  return {
    ...context,
    guard,
    url,
    runs,
    begin,
    send: (sent) => begin(sent).done,
    run: (number) => nth(runs, number),
    arrived: (number) => nth(arrivals, number),
  };
}

/** Waits until the list has that many items, and gives the last of them. */
export async function nth(list, number) {
  await eventually(() => list.length >= number);
  return list[number - 1];
}

/** Cuts a client's connection, and waits until the server has seen that. */
export async function disconnect(client, res) {
  const socket = res.socket ?? res.req.socket;
  client.req.destroy();
  // The guard holds the socket's events back, so there is none to wait for.
  await eventually(() => socket.closed);
  for (let turn = 0; turn < 2; turn += 1) await new Promise(setImmediate);
}
