import { afterEach, beforeEach, expect, test } from '@jest/globals';
import { describeRedis, useRedis } from '../../../support/redis.js';
import { restore, serveOn } from './dump.js';
import fixture from './fixtures/version-1.json';

const EDIT = { tool: 'Edit', input: { file_path: '/a' } };

describeRedis('data stored in format version 1', () => {
  const redis = useRedis();
  const { mcpSessions } = fixture;
  let app;

  beforeEach(async () => {
    const client = await redis.client('ioredis');
    await client.flushall();
    await restore(client, fixture);
    app = await serveOn(await redis.client(), 'this release');
  });
  afterEach(() => app.close());

  test('replays its answers, to a principal and to the holder of an API key', async () => {
    const replay = { status: 201, body: { ranOn: 'old release' } };
    expect(await app.prompt('key', { text: 'héllo' })).toMatchObject(replay);
    expect((await app.prompt('key', { text: 'another' })).status).toBe(422);
    const byApiKey = { 'x-test-login': '', 'x-api-key': 'not a secret', 'idempotency-key': 'key' };
    expect(await app.post('/sessions/s/input', {}, byApiKey)).toMatchObject(replay);
  });

  test('goes on counting at both levels', async () => {
    const { body, headers } = await app.search('agent');
    expect(body.count).toBe(3);
    expect(headers.ratelimit).toContain('"principal";r=21;');
  });

  test('keeps its open gates and its marks', async () => {
    expect((await app.hook('check', EDIT)).allow).toBe(true);
    const elsewhere = { ...EDIT, session_id: 'another' };
    expect((await app.hook('check', elsewhere)).allow).toBe(false);
    const bobs = await app.post('/hooks/check', elsewhere, { 'x-test-login': 'bob' });
    expect(bobs.body.allow).toBe(true);
    expect((await app.registry.snapshot()).harness.sessions).toContainEqual(
      expect.objectContaining({ session: 's', harness: 'old harness', cwd: '/project' }),
    );
  });

  test('rebuilds its MCP session, and knows the call that a hook announced', async () => {
    const meta = { 'claudecode/toolUseId': 'call' };
    expect((await app.callTool(mcpSessions.open, 'whoami', meta)).value).toEqual({
      servedBy: 'this release',
      client: 'old client',
      agent: 'subagent',
      count: 1,
    });
    expect((await app.callTool(mcpSessions.deleted, 'whoami')).status).toBe(404);
  });

  test('is found by endSession', async () => {
    await app.registry.endSession({ principal: 'ann', session: 's' });
    expect((await app.prompt('key', { text: 'héllo' })).body.ranOn).toBe('this release');
    expect((await app.search('agent')).body.count).toBe(1);
    expect((await app.hook('check', EDIT)).allow).toBe(false);
    expect((await app.callTool(mcpSessions.open, 'whoami')).status).toBe(404);
  });
});
