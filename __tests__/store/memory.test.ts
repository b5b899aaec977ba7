import { describe, expect, test } from '@jest/globals';
import { memoryStore } from 'sessionward';

const ALICE = 'principal:alice';
const BOB = 'principal:bob';
const times = (count, each) => Promise.all(Array.from({ length: count }, (_, n) => each(n)));

function share(limits, store = memoryStore(), name = 'test') {
  const records = store.records(name, limits);
  return {
    records,
    write: async (owner, key, change, now = 0) =>
      (await records.write(owner, key, { ttlMs: 100, ...change }, now)).outcome,
    keysOf: async (owner, now = 0) =>
      (await records.list(owner, Infinity, now)).map(({ key }) => key),
  };
}

describe('records', () => {
  test('a record lives until the instant that its time is up', async () => {
    const { records, write } = share({ maxEntries: 9 });
    await write(ALICE, 'k');
    expect(await records.read(ALICE, 'k', 99)).toEqual({});
    expect(await records.read(ALICE, 'k', 100)).toBeUndefined();
  });

  test("an expired record gives way before any live one, even a heavier owner's", async () => {
    const { write, keysOf } = share({ maxEntries: 3 });
    await times(2, (n) => write(ALICE, `a${n}`));
    await write(BOB, 'brief', { ttlMs: 1 });
    await write(ALICE, 'a2', {}, 1);
    expect(await keysOf(ALICE, 1)).toEqual(['a0', 'a1', 'a2']);
  });

  test('a newcomer takes from the heaviest owner until they hold the same', async () => {
    const { write, keysOf } = share({ maxEntries: 10 });
    await times(10, (n) => write(ALICE, `a${n}`));
    await times(5, (n) => write(BOB, `b${n}`));
    expect(await keysOf(ALICE)).toEqual(['a5', 'a6', 'a7', 'a8', 'a9']);
    await times(100, (n) => write(BOB, `c${n}`));
    expect((await keysOf(ALICE)).length).toBeGreaterThanOrEqual(4);
  });

  test('invented owners weigh as one against a principal', async () => {
    const { write, keysOf } = share({ maxEntries: 10 });
    await times(4, (n) => write(ALICE, `a${n}`));
    await times(1000, (n) => write(`hash-${n}`, 'k'));
    expect(await keysOf(ALICE)).toHaveLength(4);
    expect(await keysOf(undefined)).toHaveLength(10);
  });

  test('with principalsFirst, an owner with no principal never displaces one', async () => {
    const { write, keysOf } = share({ maxEntries: 3, principalsFirst: true });
    await write('hash', 'k');
    await times(3, (n) => write(ALICE, `a${n}`));
    expect(await write('hash', 'k')).toBe('full');
    expect(await keysOf(undefined)).toEqual(['a0', 'a1', 'a2']);
  });

  test("a session at its cap makes its own room in a full share, and spares others'", async () => {
    const { write, keysOf } = share({ maxEntries: 5 });
    await times(3, (n) => write(BOB, `b${n}`));
    await times(3, (n) => write(ALICE, `a${n}`, { session: 's', maxPerSession: 2 }));
    expect(await keysOf(undefined)).toEqual(['b0', 'b1', 'b2', 'a1', 'a2']);
  });

  test("a flood in one share leaves another's records alone", async () => {
    const store = memoryStore();
    const [quiet, busy] = ['quiet', 'busy'].map((name) => share({ maxEntries: 2 }, store, name));
    await quiet.write(ALICE, 'k');
    await times(100, (n) => busy.write(ALICE, `k${n}`));
    expect(await quiet.keysOf(ALICE)).toEqual(['k']);
  });

  test("the store's options override a part's own size", async () => {
    const store = memoryStore({ maxHarnessSessions: 2, maxIdempotencyBytes: 1000 });
    const harness = share({ maxEntries: 99 }, store, 'harness');
    await times(3, (n) => harness.write(ALICE, `k${n}`));
    expect(await harness.keysOf(ALICE)).toEqual(['k1', 'k2']);
    const idempotency = share({ maxBytes: 1e9 }, store, 'idempotency');
    expect(await idempotency.write(ALICE, 'k', { set: { body: Buffer.alloc(1000) } })).toBe('full');
  });
});

describe('a full store of counters', () => {
  function full(maxCounters) {
    const { counters } = memoryStore({ maxCounters });
    const usual = { cost: 1, limit: 5, windowMs: 100, ceiling: { key: 'all', limit: 50 } };
    const charge = (owner, key = 'agent') => counters.charge({ ...usual, owner, key }, 0);
    return { counters, charge };
  }

  test('keeps the ceiling of a caller that rotates agent ids', async () => {
    const { charge } = full(10);
    const tallies = await times(60, (n) => charge(ALICE, `agent${n}`));
    expect(tallies.filter(({ overCeiling }) => !overCeiling)).toHaveLength(50);
  });

  test("keeps a principal's count through a flood of addresses", async () => {
    const { counters, charge } = full(10);
    await charge(ALICE);
    await times(1000, (n) => charge(`address-${n}`));
    expect(await charge(ALICE)).toMatchObject({ count: 2, ceilingCount: 2 });
    expect((await counters.usage(0)).entries).toBe(10);
  });

  test.each(['address-', 'principal:'])('still counts each new %s caller', async (kind) => {
    const { charge } = full(10);
    await times(100, (n) => charge(kind + n));
    const tallies = await times(6, (n) => charge(kind + 'xy'[n % 2]));
    expect(tallies.slice(-2).map(({ count }) => count)).toEqual([3, 3]);
  });
});

test('a bad size is refused by name', () => {
  expect(() => memoryStore({ maxCounters: 0 })).toThrow(/memoryStore: option "maxCounters"/);
});
