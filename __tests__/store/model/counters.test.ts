import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { memoryStore } from 'sessionward';
import { describeRedis, useRedis } from '../../support/redis.js';

const owner = fc.constantFrom('principal:a', 'principal:b', '10.0.0.1', '10.0.0.2');
const session = fc.constantFrom('s', 'st');
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 3 });
const charge = fc.record({
  owner,
  session: maybe(session),
  key: fc.constantFrom('a', 'ta', 'b'),
  limit: fc.integer({ min: 1, max: 3 }),
  ceiling: maybe(fc.record({ key: fc.constant('all'), limit: fc.integer({ min: 3, max: 9 }) })),
});
const steps = fc.array(
  fc.oneof(
    { weight: 12, arbitrary: fc.record({ charge }) },
    { weight: 1, arbitrary: fc.record({ end: session, owner: maybe(owner) }) },
    { weight: 1, arbitrary: fc.record({ wait: fc.nat(40) }) },
  ),
  { maxLength: 150, size: 'max' },
);

function referenceCharge(windows, { owner, session, key, limit, windowMs, ceiling }, now) {
  const windowOf = (session, key) =>
    windows.find(
      (each) => each.owner === owner && each.session === session && each.key === key,
    ) ?? { owner, session, key, count: 0, resetAt: now + windowMs };
  const addOne = (window) => window.count++ === 0 && windows.push(window);
  const [own, all] = [windowOf(session, key), windowOf(undefined, ceiling?.key)];
  const count = own.count + 1;
  const overCeiling = all.count >= (ceiling?.limit ?? Infinity);
  if (!overCeiling) addOne(own);
  if (!overCeiling && ceiling && count <= limit) addOne(all);
  const instants = { resetAt: own.resetAt, ceilingResetAt: all.resetAt };
  return { counts: { count, ceilingCount: all.count, overCeiling }, instants };
}

async function expectSameAsReference({ counters, shared }, windowMs, all) {
  let windows = [];
  let now = 0;
  for (const step of all) {
    now += step.wait ?? 0;
    const ended = (each) =>
      step.end !== undefined &&
      each.session === step.end &&
      (step.owner ? each.owner === step.owner : !each.owner.startsWith('principal:'));
    windows = windows.filter((each) => each.resetAt > now && !ended(each));
    if (step.end) await counters.dropSession(step.owner, step.end);
    if (!step.charge) continue;
    const { counts, instants } = referenceCharge(windows, { ...step.charge, windowMs }, now);
    const tally = await counters.charge({ ...step.charge, windowMs }, now);
    expect(tally).toMatchObject(shared ? counts : { ...counts, ...instants });
  }
  expect((await counters.usage(now)).entries).toBe(windows.length);
}

test("the memory store's counters agree with the reference", async () => {
  const property = fc.asyncProperty(steps, (all) => expectSameAsReference(memoryStore(), 50, all));
  await expect(fc.assert(property, { seed: 6, numRuns: 200 })).resolves.toBeUndefined();
});

describeRedis("Redis's counters", () => {
  const redis = useRedis();

  test('agree with the reference, and each key has an expiry', async () => {
    const client = await redis.client();
    let run = 0;
    const property = fc.asyncProperty(steps, async (all) =>
      expectSameAsReference(await redis.store({ client, prefix: `${run++}:` }), 3_600_000, all),
    );
    await fc.assert(property, { seed: 6, numRuns: 40 });
    const [, keys, expires] = /keys=(\d+),expires=(\d+)/.exec(await client.info('keyspace'));
    expect(expires).toBe(keys);
  }, 60_000);
});
