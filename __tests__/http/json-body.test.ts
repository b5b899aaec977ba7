import { fork } from 'node:child_process';
import { once } from 'node:events';
import { request } from 'node:http';
import { join } from 'node:path';
import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib';
import { afterAll, afterEach, beforeAll, describe, expect, jest, test } from '@jest/globals';
import express from 'express';
import { readJsonBody } from '../../lib/http/json-body.js';
import { RunningWork } from '../../lib/registry/running-work.js';
import { serve } from '../support/serve.js';

const MIB = 2 ** 20;
const listOf = (item, count) => `[${`${item},`.repeat(count)}0]`;
const fileOf = (bytes) =>
  JSON.stringify({ content: 'é = { "a": [1, 2] }; // ✓\\\n'.repeat(bytes / 30) });

async function echo(maxBytes, onRequest) {
  const budget = { running: new RunningWork(128 * MIB), owner: 'owner', maxBytes };
  return serve(
    express().use((req, res) => {
      void readJsonBody(req, res, budget).then((body) => res.json(body.value ?? body.detail));
      onRequest?.(req);
    }),
  );
}

const JSON_TEXT = '{"a":"é"}';
test.each([
  [{ 'Content-Encoding': 'GZIP' }, gzipSync(JSON_TEXT), { a: 'é' }],
  [{ 'Content-Encoding': 'deflate' }, deflateSync(JSON_TEXT), { a: 'é' }],
  [{ 'Content-Encoding': 'br' }, brotliCompressSync(JSON_TEXT), { a: 'é' }],
  [
    { 'Content-Type': 'text/plain; charset="latin1"' },
    Buffer.from(JSON_TEXT, 'latin1'),
    { a: 'é' },
  ],
  [{ 'Content-Type': 'a/b;charset=utf-16' }, Buffer.from('[1]', 'utf16le').swap16(), [1]],
  [{ 'Content-Encoding': 'gzip' }, JSON_TEXT, 'The body does not fit its Content-Encoding.'],
  [{ 'Content-Encoding': 'lzma' }, JSON_TEXT, 'The body has an unsupported Content-Encoding.'],
  [{ 'Content-Type': 'a/b; charset=x' }, JSON_TEXT, 'The body has an unsupported charset.'],
  [{ 'Content-Encoding': 'gzip' }, gzipSync(' '.repeat(101)), 'The body is larger than 100 bytes.'],
  [{}, ' '.repeat(101), 'The body is larger than 100 bytes.'],
  [{}, '"a\\"', 'The body is not valid JSON.'],
])('reads a body with %j, or names its fault (%#)', async (headers, body, expected) => {
  const response = await fetch(await echo(100), { method: 'POST', headers, body });
  expect(await response.json()).toEqual(expected);
});

test('keeps every character of a long text whole, after a byte order mark', async () => {
  const text = '€😀'.repeat(300_000);
  const response = await fetch(await echo(4 * MIB), { method: 'POST', body: `\uFEFF"${text}"` });
  expect((await response.json()) === text).toBe(true);
});

test.each(['x', '\\'])(
  'weighs what follows a text full of quotes that ends in %s',
  async (last) => {
    const text = JSON.stringify('"a",'.repeat(5000) + last);
    const url = await echo(16 * MIB);
    const send = async (body) => (await fetch(url, { method: 'POST', body })).json();
    expect(await send(`[${text},${listOf('{}', 600_000)}]`)).toBe('The body has too many values.');
    expect(await send(`${text.slice(0, -1)}\\`)).toBe('The body is not valid JSON.');
    expect(await send(`${text.slice(0, -1)}${'{},'.repeat(600_000)}"`)).toHaveLength(1_820_001);
  },
);

test.each([100_000, MIB / 2])('gives up on a sender that stalls after %d bytes', async (bytes) => {
  const timers = jest.spyOn(globalThis, 'setTimeout');
  let arrived = 0;
  const url = await echo(MIB, (req) =>
    req.on('data', ({ length }) => {
      if ((arrived += length) < bytes) return;
      timers.mock.calls.find(([, ms]) => ms === 15_000)[0]();
    }),
  );
  const slow = request(url, { method: 'POST' }).on('error', () => {});
  slow.write(' '.repeat(bytes));
  const [response] = await once(slow, 'response');
  expect(String(await response.toArray())).toContain('arrives too slowly');
  timers.mockRestore();
});

describe('in a process with a heap of 256 MB', () => {
  let child;
  let url;

  beforeAll(async () => {
    const execArgv = ['--max-old-space-size=256', '--max-semi-space-size=1', '--import=tsx'];
    child = fork(join(__dirname, 'small-heap-server.ts'), { execArgv });
    const [port] = await Promise.race([once(child, 'message'), once(child, 'exit')]);
    if (child.exitCode !== null) throw new Error('The server did not start.');
    url = `http://127.0.0.1:${port}`;
  }, 60_000);
  afterEach(release);
  afterAll(() => child.kill());

  // Once an unread response is collected, fetch closes its connection, which gives the room back.
  const responses = [];
  async function send(action, owner, body, headers) {
    const init = { method: 'POST', body, headers: { 'X-Owner': owner, ...headers } };
    const response = await fetch(`${url}/${action}`, init);
    responses.push(response);
    return response.status;
  }
  async function release() {
    await fetch(`${url}/release`, { method: 'POST' });
    await Promise.all(responses.splice(0).map((response) => response.text()));
  }
  const GZIP = { 'Content-Encoding': 'gzip' };

  test('refuses 16 kB that inflate to millions of values', async () => {
    for (const text of [listOf('{}', 5e6), listOf('{"30":0}', 15e5), '['.repeat(15 * MIB)]) {
      expect(await send('read', 'a', gzipSync(text), GZIP)).toBe(413);
    }
  }, 60_000);

  test('reads a file of 10 MB, and 4 MB of rows or of numbers', async () => {
    const rows = listOf('{"id":12345,"name":"Ann Lee","score":1.5}', 95_000);
    for (const text of [fileOf(10 * MIB), rows, listOf('7', 2e6)]) {
      expect(await send('read', 'a', text)).toBe(200);
    }
  }, 60_000);

  const uniqueKeys = () => `[${Array.from({ length: 140_000 }, (_, n) => `{"k${n}":0.5}`).join()}]`;
  test.each([
    ['empty objects', () => listOf('{}', 250_000)],
    ['objects with an index', () => listOf('{"34":0}', 50_000)],
    ['objects that share no key', uniqueKeys],
    ['wide text', () => `"✓${'x'.repeat(9 * MIB)}"`],
  ])(
    'survives crowds whose bodies of %s are all held, and still reads an ordinary one',
    async (_, textOf) => {
      const body = gzipSync(textOf());
      const crowdOf = (kind) =>
        Promise.all(Array.from({ length: 8 }, (_, n) => send('hold', kind + n, body, GZIP)));
      expect(new Set(await crowdOf('address '))).toEqual(new Set([200, 503]));
      expect(await send('read', 'principal:a', fileOf(2 * MIB))).toBe(200);
      expect(await crowdOf('principal:')).toContain(503);
      expect(await send('read', 'address 0', JSON_TEXT)).toBe(200);
    },
    120_000,
  );

  test("one owner's bodies leave room for another's, and give theirs back", async () => {
    const file = fileOf(4 * MIB);
    const statuses = [];
    for (let sent = 0; sent < 3; sent++) statuses.push(await send('hold', 'a', file));
    expect(statuses).toEqual([200, 200, 503]);
    expect(await send('read', 'b', file)).toBe(200);
    await release();
    expect(await send('read', 'a', file)).toBe(200);
  }, 60_000);

  test('a sender holds no room for what it has only promised', async () => {
    const headers = { 'X-Owner': 'a', 'Content-Length': 16 * MIB, Expect: '100-continue' };
    const slow = Array.from({ length: 8 }, () =>
      request(`${url}/read`, { method: 'POST', headers }).on('error', () => {}),
    );
    await Promise.all(slow.map((each) => once(each, 'continue')));
    expect(await send('read', 'a', fileOf(10 * MIB))).toBe(200);
    for (const each of slow) each.destroy();
  }, 60_000);
});
