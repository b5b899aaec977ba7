import { describe, expect, test } from '@jest/globals';
import { memoryStore } from 'sessionward';

const ALICE = 'principal:alice';
const BOB = 'principal:bob';
const times = (count, each) => Array.from({ length: count }, (_, n) => each(n));

function share(limits, store = memoryStore(), name = 'test') {
  const records = store.records(name, limits);
  return {
    records,
    write: (owner, key, change, now = 0) =>
      records.write(owner, key, { ttlMs: 100, ...change }, now).outcome,
    keysOf: (owner, now = 0) => records.list(owner, Infinity, now).map(({ key }) => key),
  };
}

describe('records', () => {
  test('a record lives until the instant that its time is up', () => {
    const { records, write } = share({ maxEntries: 9 });
    write(ALICE, 'k');
    expect(records.read(ALICE, 'k', 99)).toEqual({});
    expect(records.read(ALICE, 'k', 100)).toBeUndefined();
  });

  test("an expired record gives way before any live one, even a heavier owner's", () => {
    const { write, keysOf } = share({ maxEntries: 3 });
    times(2, (n) => write(ALICE, `a${n}`));
    write(BOB, 'brief', { ttlMs: 1 });
    write(ALICE, 'a2', {}, 1);
    expect(keysOf(ALICE, 1)).toEqual(['a0', 'a1', 'a2']);
  });

  test('a newcomer takes from the heaviest owner until they hold the same', () => {
    const { write, keysOf } = share({ maxEntries: 10 });
    times(10, (n) => write(ALICE, `a${n}`));
    times(5, (n) => write(BOB, `b${n}`));
    expect(keysOf(ALICE)).toEqual(['a5', 'a6', 'a7', 'a8', 'a9']);
    times(100, (n) => write(BOB, `c${n}`));
    expect(keysOf(ALICE).length).toBeGreaterThanOrEqual(4);
  });

  test('invented owners weigh as one against a principal', () => {
    const { write, keysOf } = share({ maxEntries: 10 });
    times(4, (n) => write(ALICE, `a${n}`));
    times(1000, (n) => write(`hash-${n}`, 'k'));
    expect(keysOf(ALICE)).toHaveLength(4);
    expect(keysOf(undefined)).toHaveLength(10);
  });

  test('with principalsFirst, an owner with no principal never displaces one', () => {
    const { write, keysOf } = share({ maxEntries: 3, principalsFirst: true });
    write('hash', 'k');
    times(3, (n) => write(ALICE, `a${n}`));
    expect(write('hash', 'k')).toBe('full');
    expect(keysOf(undefined)).toEqual(['a0', 'a1', 'a2']);
  });

  test("a session at its cap makes its own room in a full share, and spares others'", () => {
    const { write, keysOf } = share({ maxEntries: 5 });
    times(3, (n) => write(BOB, `b${n}`));
    times(3, (n) => write(ALICE, `a${n}`, { session: 's', maxPerSession: 2 }));
    expect(keysOf(undefined)).toEqual(['b0', 'b1', 'b2', 'a1', 'a2']);
  });

  test("a flood in one share leaves another's records alone", () => {
    const store = memoryStore();
    const [quiet, busy] = ['quiet', 'busy'].map((name) => share({ maxEntries: 2 }, store, name));
    quiet.write(ALICE, 'k');
    times(100, (n) => busy.write(ALICE, `k${n}`));
    expect(quiet.keysOf(ALICE)).toEqual(['k']);
  });

  test("the store's options override a part's own size", () => {
    const store = memoryStore({ maxHarnessSessions: 2, maxIdempotencyBytes: 1000 });
    const harness = share({ maxEntries: 99 }, store, 'harness');
    times(3, (n) => harness.write(ALICE, `k${n}`));
    expect(harness.keysOf(ALICE)).toEqual(['k1', 'k2']);
    const idempotency = share({ maxBytes: 1e9 }, store, 'idempotency');
    expect(idempotency.write(ALICE, 'k', { set: { body: Buffer.alloc(1000) } })).toBe('full');
  });
});

describe('a full store of counters', () => {
  function full(maxCounters) {
    const { counters } = memoryStore({ maxCounters });
    const usual = { limit: 5, windowMs: 100, ceiling: { key: 'all', limit: 50 } };
    const charge = (owner, key = 'agent') => counters.charge({ ...usual, owner, key }, 0);
    return { counters, charge };
  }

  test('keeps the ceiling of a caller that rotates agent ids', () => {
    const { charge } = full(10);
    const tallies = times(60, (n) => charge(ALICE, `agent${n}`));
    expect(tallies.filter(({ overCeiling }) => !overCeiling)).toHaveLength(50);
  });

  test("keeps a principal's count through a flood of addresses", () => {
    const { counters, charge } = full(10);
    charge(ALICE);
    times(1000, (n) => charge(`address-${n}`));
    expect(charge(ALICE)).toMatchObject({ count: 2, ceilingCount: 2 });
    expect(counters.usage(0).entries).toBe(10);
  });

  test.each(['address-', 'principal:'])('still counts each new %s caller', (kind) => {
    const { charge } = full(10);
    times(100, (n) => charge(kind + n));
    const counts = times(3, () => [charge(`${kind}x`).count, charge(`${kind}y`).count]);
    expect(counts.at(-1)).toEqual([3, 3]);
  });
});

test('a bad size is refused by name', () => {
  expect(() => memoryStore({ maxCounters: 0 })).toThrow(/memoryStore: option "maxCounters"/);
});
