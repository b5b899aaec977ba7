import assert from 'node:assert/strict';
import { Agent, request } from 'node:http';
import { text } from 'node:stream/consumers';

/** Posts JSON over kept-alive loopback connections, and fails on any reply that is not 2xx. */
export function clientOf(port) {
  assert.ok(port > 0, 'The server did not start.');
  const agent = new Agent({ keepAlive: true });

  return async function post(path, body, extraHeaders) {
    const headers = { 'content-type': 'application/json', ...extraHeaders };
    const response = await new Promise((resolve, reject) => {
      request({ host: '127.0.0.1', port, path, method: 'POST', headers, agent }, resolve)
        .on('error', reject)
        .end(typeof body === 'string' ? body : JSON.stringify(body));
    });
    const reply = { headers: response.headers, text: await text(response) };
    if (response.statusCode > 299) assert.fail(`${response.statusCode}: ${reply.text}`);
    return reply;
  };
}

/** A JSON value of about this size, made of chat messages. */
export function messagesOf(bytes) {
  return Array.from({ length: Math.ceil(bytes / 130) }, (_, index) => ({
    role: index % 2 ? 'assistant' : 'user',
    index,
    content: `Message ${index}: please rename the function, run the tests and tell me what they say.`,
  }));
}
