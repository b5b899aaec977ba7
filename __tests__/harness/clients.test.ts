import { once } from 'node:events';
import { connect, createServer } from 'node:http2';
import { describe, expect, test } from '@jest/globals';
import express from 'express';
import overHttp2 from 'http2-express';
import request from 'supertest';
import { harnessGuard } from 'sessionward';
import { denialIn, guardedApp } from './guarded-app.js';

const CHECK = '/check?session_id=s1&tool=Read';

test.each([
  [{ 'User-Agent': 'curl/8.14.1' }, 200],
  [{ 'User-Agent': 'node', 'Sec-Fetch-Mode': 'cors' }, 200],
  [{ 'User-Agent': 'Mozilla/5.0 (Windows NT 10.0) WindowsPowerShell/5.1' }, 200],
  [{ 'User-Agent': 'Mozilla/5.0', Referer: 'http://localhost:5173/page' }, 200],
  [{ 'User-Agent': 'Mozilla/5.0', Origin: 'http://localhost:5173' }, 200],
  [{ 'User-Agent': 'Mozilla/5.0' }, 403],
  [{ 'Sec-Fetch-Site': 'cross-site' }, 403],
  [{ 'Sec-Fetch-Site': 'same-origin', Referer: 'http://rebound.example/' }, 403],
])('GET /check with %j gets %i', async (headers, status) => {
  const { url } = await guardedApp();
  await request(url).get(CHECK).set(headers).expect(status);
});

// http2-express needs Express 5, which is the one that has no `query` middleware.
const describeHttp2 = express.query ? describe.skip : describe;

describeHttp2('under HTTP/2', () => {
  test('decides, and refuses', async () => {
    const { registry } = await guardedApp();
    const verifyToken = (token) => (token === 'good' ? { principal: 'ann' } : null);
    const server = createServer(overHttp2(express).use(harnessGuard({ registry, verifyToken })));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    const client = connect(`http://127.0.0.1:${server.address().port}`);
    async function post(path, token, fields, headers) {
      const head = {
        ':method': 'POST',
        ':path': path,
        authorization: `Bearer ${token}`,
        ...headers,
      };
      const stream = client.request(head).end(JSON.stringify({ session_id: 's1', ...fields }));
      const [{ ':status': status }] = await once(stream, 'response');
      return [status, JSON.parse(Buffer.concat(await stream.toArray()))];
    }
    try {
      const write = { tool: 'Write', input: { content: 'x'.repeat(2 ** 20) } };
      expect(await post('/check', 'good', write)).toEqual([200, { allow: true }]);
      expect(denialIn((await post('/check', 'bad', write))[1])).toContain('not valid');
      expect(await post('/post-tool', 'bad')).toMatchObject([401, { code: 'invalid_token' }]);
      expect(await post('/post-tool', 'good')).toMatchObject([400, { code: 'malformed_event' }]);
      expect((await post('/check', 'good', {}, { origin: 'https://a.example' }))[0]).toBe(403);
    } finally {
      client.destroy();
      server.close();
    }
  });
});
