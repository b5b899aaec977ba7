import { execFileSync, spawn } from 'node:child_process';
import { EventEmitter, once } from 'node:events';
import { EventSourceParserStream } from 'eventsource-parser/stream';

const SERVER = ['node', '--import', 'tsx', 'examples/streamer/server.ts'];

/** Starts the example as its own process. `after` is given the function that stops it. */
export async function spawnStreamer({ cwd, env, after, command: [program, ...args] = SERVER }) {
  const server = spawn(program, args, { cwd, env: { PORT: '0', ...env }, detached: true });
  const closed = once(server, 'close');
  after(async () => {
    if (server.exitCode === null && !server.signalCode) process.kill(-server.pid!, 'SIGINT');
    await closed;
  });

  const output = { stdout: '', stderr: '' };
  server.stderr.on('data', (chunk) => (output.stderr += chunk));
  await new Promise((resolve, reject) => {
    server.stdout.on('data', (chunk) => /Open .*\n/.test((output.stdout += chunk)) && resolve());
    closed.then(() => reject(new Error(`The streamer did not start: ${output.stderr}`)), reject);
  });
  const printed = (label) => new RegExp(`${label} +(.+)`).exec(output.stdout)[1];
  const url = printed('Streamer');
  const token = env.TOKEN ?? printed('Token');

  async function call(method, path, body, headers = {}) {
    const response = await fetch(url + path, {
      method,
      headers: { authorization: `Bearer ${token}`, 'content-type': 'application/json', ...headers },
      ...(body !== undefined && { body: typeof body === 'string' ? body : JSON.stringify(body) }),
    });
    const text = await response.text();
    return { status: response.status, headers: response.headers, body: text && JSON.parse(text) };
  }

  const newSession = async () => join((await call('POST', '/api/sessions')).body.id);

  async function join(id) {
    const path = `/api/sessions/${id}`;
    const view = (headers) =>
      watch(`${url}${path}/events`, { authorization: `Bearer ${token}`, ...headers });
    const send = (input, idempotencyKey) =>
      call('POST', `${path}/input`, { input, idempotencyKey });
    return { id, path, send, view, events: await view(), child: () => childOf(id) };
  }

  return { url, link: printed('Open'), token, server, closed, output, call, newSession, join };
}

/** Collects a stream's events. `next(name)` resolves to each event of that name in turn. */
async function watch(url, headers) {
  const leaving = new AbortController();
  const response = await fetch(url, { headers, signal: leaving.signal });
  const all = [];
  const taken = {};
  const arrivals = new EventEmitter().setMaxListeners(0);
  const parsed = response.body
    .pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream());
  void (async () => {
    for await (const { id, event, data } of parsed) {
      all.push({ id, event, data: JSON.parse(data) });
      arrivals.emit(event);
    }
  })().catch(() => {});

  const named = (name) => all.filter(({ event }) => event === name).map(({ data }) => data);
  async function next(name) {
    const index = (taken[name] = (taken[name] ?? -1) + 1);
    while (named(name).length <= index) await once(arrivals, name);
    return named(name)[index];
  }
  /** Each finished tool call with its result, in the order that they finished. */
  const calls = () =>
    named('result').map((result) => ({
      ...named('tool').find(({ id }) => id === result.id),
      ...result,
    }));
  return { all, named, next, calls, leave: () => leaving.abort() };
}

/** The process that the server started for a session, and the environment that it was given. */
function childOf(sessionId) {
  const read = (...args) => execFileSync(args[0], args.slice(1), { encoding: 'utf8' });
  const pid = Number(read('pgrep', '-o', '-f', sessionId));
  const environment = read('ps', 'eww', '-p', String(pid));
  return { pid, environment, token: /STREAMER_TOKEN=(\S+)/.exec(environment)[1] };
}

export function isRunning(pid) {
  try {
    // An orphan stays a zombie for as long as a container's first process fails to reap it.
    return !execFileSync('ps', ['-o', 'stat=', '-p', String(pid)], { encoding: 'utf8' }).includes(
      'Z',
    );
  } catch (error) {
    if (error.status === 1) return false;
    throw error;
  }
}
