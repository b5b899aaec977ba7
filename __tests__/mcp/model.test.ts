import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { bearer, MINUTE, setUp, verifyToken } from './support/router.js';
import { initialize, sessionAt, toolCall } from './support/wire.js';

const limits = {
  maxSessions: 4,
  maxSessionsPerIdentity: 2,
  maxUnauthenticatedSessions: 2,
  idleTtlMs: 10 * MINUTE,
  unauthenticatedMaxLifetimeMs: 15 * MINUTE,
  evictAfterIdleMs: 2 * MINUTE,
  resurrectTtlMs: 40 * MINUTE,
};

/** The documented rules, written as plainly as they can be. `live` is least recently used first. */
class Model {
  sessions = [];
  live = [];

  constructor(clock) {
    this.clock = clock;
  }

  /** "provisional", "team" for the shared key, or a principal. */
  holderOf = ({ token, pairedAs }) => token ?? pairedAs ?? 'provisional';

  drop(session) {
    this.live = this.live.filter((each) => each !== session);
    session.pairedAs = undefined;
  }

  use(session) {
    session.usedAt = this.clock.now;
    if (this.live.includes(session))
      this.live = [...this.live.filter((each) => each !== session), session];
  }

  expire() {
    for (const session of this.sessions) {
      const idleMs = this.clock.now - session.usedAt;
      if (session.until === undefined && idleMs >= limits.idleTtlMs) this.drop(session);
      if (this.clock.now >= (session.until ?? session.usedAt + limits.resurrectTtlMs))
        this.end(session);
    }
  }

  end(session) {
    this.drop(session);
    session.gone = true;
  }

  seat(session, holder = this.holderOf(session)) {
    const others = this.live.filter((each) => each !== session);
    const heldBy = (...holders) => others.filter((each) => holders.includes(this.holderOf(each)));
    const isIdle = ({ token, usedAt }) =>
      token && this.clock.now - usedAt >= limits.evictAfterIdleMs;
    const quota = { provisional: limits.maxUnauthenticatedSessions, team: Infinity };

    let victims;
    if (heldBy(holder).length >= (quota[holder] ?? limits.maxSessionsPerIdentity))
      victims = heldBy(holder);
    else if (others.length < limits.maxSessions) victims = undefined;
    else if (holder === 'provisional') victims = heldBy(holder);
    else if (holder === 'team') victims = heldBy('provisional', 'team');
    else victims = [...heldBy('provisional', 'team'), ...others.filter(isIdle)];

    if (victims?.length === 0) return false;
    if (victims) this.drop(victims[0]);
    this.live = [...this.live.filter((each) => each !== session), session];
    return true;
  }

  /** Whom the call is served for, or the status that refuses it. */
  call(session) {
    if (!this.visit(session)) return 404;
    const holder = this.holderOf(session);
    const served = holder === 'provisional' || this.live.includes(session) || this.seat(session);
    return served ? holder : 503;
  }

  /** Any request restarts the record's clock, and gives a dropped paired session its lifetime. */
  visit(session) {
    if (session.gone) return false;
    if (this.holderOf(session) === 'provisional') {
      session.until ??= this.clock.now + limits.unauthenticatedMaxLifetimeMs;
    }
    this.use(session);
    return true;
  }
}

const principal = fc.constantFrom('ann', 'bob', 'cy');
const step = fc.oneof(
  {
    arbitrary: fc.tuple(
      fc.constant('initialize'),
      fc.oneof(principal, fc.constantFrom(undefined, undefined, 'team')),
    ),
    weight: 4,
  },
  { arbitrary: fc.tuple(fc.constant('call'), fc.nat(20)), weight: 4 },
  { arbitrary: fc.tuple(fc.constant('pair'), fc.nat(20), principal), weight: 2 },
  fc.tuple(fc.constant('delete'), fc.nat(20)),
  { arbitrary: fc.tuple(fc.constant('wait'), fc.constantFrom(1, 2, 5, 9, 30)), weight: 2 },
);

async function whoWasServed(response) {
  if (!response.ok) return response.status;
  const { isError, content } = (await response.json()).result;
  return isError ? 'provisional' : (JSON.parse(content[0].text).caller.principal ?? 'team');
}

function stepsOn({ url, clock }, model) {
  return {
    async initialize(token) {
      const headers = token && bearer(token);
      const response = await initialize(url, headers);
      const session = {
        token,
        wire: sessionAt(url, response.headers.get('mcp-session-id'), headers),
      };
      expect(response.status).toBe(model.seat(session) ? 200 : 503);
      if (response.ok && model.visit(session)) model.sessions.push(session);
    },
    async call(session) {
      const response = await session.wire.send(toolCall('whoami'));
      expect(await whoWasServed(response)).toBe(model.call(session));
    },
    async pair(session, name) {
      if (session.token || !model.visit(session)) return;
      const paired = model.seat(session, name);
      expect((await session.wire.pair(name)).startsWith('Connected')).toBe(paired);
      if (paired) Object.assign(session, { pairedAs: name, until: undefined });
    },
    async delete(session) {
      expect((await session.wire.delete()).status).toBe(session.gone ? 404 : 200);
      model.end(session);
    },
    wait(minutes) {
      clock.advance(minutes * MINUTE);
      model.expire();
    },
  };
}

test('any run of initialize, call, pair, delete and time agrees with the rules', async () => {
  await fc.assert(
    fc.asyncProperty(fc.array(step, { minLength: 40, maxLength: 40 }), async (steps) => {
      const context = await setUp({ ...limits, verifyToken, pairing: true });
      const { router, built, registry } = context;
      const model = new Model(context.clock);
      const actions = stepsOn(context, model);

      for (const [action, argument, name] of steps) {
        const session = model.sessions.at(-1 - (argument % Math.min(8, model.sessions.length)));
        if (action === 'initialize' || action === 'wait') await actions[action](argument);
        else if (session) await actions[action](session, name);

        const state = ({ wire }) => [router.hasLiveSession(wire.id), router.hasBoundToken(wire.id)];
        expect(model.sessions.map(state)).toEqual(
          model.sessions.map((each) => [model.live.includes(each), each.pairedAs !== undefined]),
        );
        expect(router.liveSessionCount()).toBe(model.live.length);
      }
      await registry.close();
      expect(built.filter(({ closed }) => closed.length !== 1)).toEqual([]);
    }),
    { seed: 5, numRuns: 60, endOnFailure: true },
  );
}, 60_000);
