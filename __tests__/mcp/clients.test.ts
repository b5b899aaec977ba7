import { describe, expect, test } from '@jest/globals';
import {
  CreateMessageRequestSchema,
  ElicitRequestSchema,
} from '@modelcontextprotocol/sdk/types.js';
import { callContext } from 'sessionward';
import { connect } from './support/clients.js';
import { bearer, setUp, verifyToken } from './support/router.js';

describe.each([
  ['v1', false],
  ['v2', false],
  ['v1', true],
  ['v2', true],
])('a %s server, reusable: %s', (sdk, reusable) => {
  test.each(['v1', 'v2', 'negotiating'])('serves the %s client', async (kind) => {
    const { url } = await setUp({ sdk, reusable, verifyToken });
    const headers = { ...bearer('ann'), 'X-Trace': 't1' };
    const { client, transport, call } = await connect(kind, url, { headers });

    expect((await client.listTools()).tools.map(({ name }) => name)).toContain('echo');
    expect(await call('echo', 'héllo 世界')).toBe('héllo 世界');
    expect(JSON.parse(await call('whoami'))).toMatchObject({
      caller: { principal: 'ann' },
      token: 'ann',
      trace: 't1',
      client: kind,
    });
    expect(transport.sessionId === undefined).toBe(sdk === 'v2' && kind === 'negotiating');
  });

  test.each(['v1', 'v2'])('an evicted %s client notices nothing', async (kind) => {
    const { url, router } = await setUp({ sdk, reusable, maxSessions: 1 });
    const capabilities = { sampling: {} };
    const first = await connect(kind, url, { capabilities });
    await first.call('echo');
    await (await connect(kind, url)).call('echo');
    expect(router.hasLiveSession(first.transport.sessionId)).toBe(false);

    expect(JSON.parse(await first.call('whoami'))).toMatchObject({ client: kind, capabilities });
    expect(router.liveSessionCount()).toBe(1);
  });
});

test.each(['v1', 'v2'])('a %s server elicits and samples from a real client', async (sdk) => {
  const { url, built } = await setUp({ sdk });
  const sampled = { role: 'assistant', model: 'm', content: { type: 'text', text: 'sampled' } };
  const { call } = await connect('v1', url, {
    capabilities: { elicitation: { form: {} }, sampling: {} },
    prepare(client) {
      client.setRequestHandler(ElicitRequestSchema, ({ params }) => ({
        action: 'accept',
        content: { name: `answer to ${params.message}` },
      }));
      client.setRequestHandler(CreateMessageRequestSchema, () => sampled);
    },
  });
  expect(await call('ask', 'who')).toBe('answer to who');
  expect(await built[0].server.server.createMessage({ messages: [], maxTokens: 1 })).toEqual(
    sampled,
  );
});

test.each(['v1', 'v2'])('the %s client resumes a call whose stream was hung up', async (kind) => {
  const { url, next } = await setUp();
  const { call } = await connect(kind, url);
  const answer = call('hold');
  const held = await next('held');
  held.hangUp();
  held.finish('worth the wait');
  expect(await answer).toBe('worth the wait');
});

test('probing a v1 server leaves no server open', async () => {
  const { url, built, router } = await setUp({ sdk: 'v1' });
  await connect('negotiating', url);
  expect(built.map(({ closed }) => closed)).toEqual([['finished'], []]);
  expect(router.liveSessionCount()).toBe(1);
});

test('callContext says what to pass when it is given anything else', () => {
  expect(() => callContext({ query: 'x' })).toThrow(/last argument of a handler/);
});
