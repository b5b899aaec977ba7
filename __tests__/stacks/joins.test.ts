import { describe, expect, test } from '@jest/globals';
import express from 'express';
import { testLogin, testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';
import { clientOf, ERAS, mountService } from './service.js';

const WHOAMI = 'mcp__service__whoami';
const announcedAs = (id) => ({ 'claudecode/toolUseId': id });

async function setUp() {
  const context = testRegistry();
  const app = express().use(testLogin);
  const service = mountService(app, context.registry, { softCapAfter: 1, blockAfter: 3 });
  const url = await serve(app);
  const as = (user, headers) => clientOf(url, { 'X-Test-Login': user, ...headers });
  return { ...context, service, as };
}

describe.each(ERAS)('in the %s era', (era) => {
  test('a call that the hook and the router both see is charged once, to its subagent', async () => {
    const ann = (await setUp()).as('ann');
    const call = await ann.connect(era);
    const seen = [];
    for (const [index, agent_id] of ['looper', 'looper', 'looper', 'sibling'].entries()) {
      await ann.hook(WHOAMI, { agent_id, tool_use_id: `id-${index}` });
      const { caller, flood } = await call('whoami', announcedAs(`id-${index}`));
      seen.push([caller.agent, flood.count, flood.softCapped]);
    }
    expect(seen).toEqual([
      ['looper', 1, false],
      ['looper', 2, true],
      ['looper', 3, true],
      ['sibling', 1, false],
    ]);
    expect(await ann.hook(WHOAMI, { agent_id: 'looper' })).toContain('Too many calls');
  });

  test("a repeated, forged or another user's id buys no free call", async () => {
    const { as } = await setUp();
    await as('ann').hook(WHOAMI, { agent_id: 'a', tool_use_id: 'paid' });
    async function served(user, id) {
      const call = await as(user).connect(era);
      let count = 0;
      while (count < 10 && !(await call('whoami', announcedAs(id))).refusal) count += 1;
      return count;
    }
    expect(await served('bob', 'paid')).toBe(3);
    expect(await served('ann', 'paid')).toBe(3);
    expect(await served('ann', 'forged')).toBe(3);
  });

  test("a mark from an unattributed call reaches its owner's hooks, and no one else's", async () => {
    const { as } = await setUp();
    await (
      await as('ann').connect(era)
    )('approve');
    expect(await as('ann').hook('Write')).toBeUndefined();
    expect(await as('bob').hook('Write')).toBeDefined();
  });
});

test("endSession tears down all four parts' state for that session, and nothing else", async () => {
  const { as, registry } = await setUp();
  const callers = [
    ['ann', 's1'],
    ['ann', 's2'],
    ['bob', 's1'],
  ];
  const probes = [];
  for (const [principal, session] of callers) {
    const client = as(principal, { 'X-Session-Id': session });
    const call = await client.connect();
    await client.prompt();
    await registry.mark({ principal, session }, 'plan');
    probes.push(async () => ({
      replayed: (await client.prompt('key')).headers.has('idempotent-replayed'),
      gateOpen: (await client.hook('Write', { agent_id: 'other' })) === undefined,
      mcp: await call('approve').catch((error) => error.status ?? error.data.status),
    }));
  }

  await registry.endSession({ principal: 'ann', session: 's1' });
  const fresh = await as('ann', { 'X-Session-Id': 's1' }).prompt('new');
  expect((await fresh.json()).count).toBe(1);
  expect(fresh.headers.get('ratelimit')).toContain('"principal";r=27');

  const kept = { replayed: true, gateOpen: true, mcp: 'approved' };
  expect(await Promise.all(probes.map((probe) => probe()))).toEqual([
    { replayed: false, gateOpen: false, mcp: 404 },
    kept,
    kept,
  ]);
});
