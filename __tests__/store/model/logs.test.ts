import { expect, jest, test } from '@jest/globals';
import fc from 'fast-check';
import { memoryStore } from 'sessionward';
import { describeRedis, startCluster, startRedis, until, useRedis } from '../../support/redis.js';
import { readAll } from '../read-log.js';
import { unreliable } from '../redis/unreliable.js';

const SEED = 6;
const MAX_BYTES = 200_000;
const BYTES_PER_EVENT = 64;

const kind = fc.constantFrom('bytes', 'events', 'feed');
const step = fc.oneof(
  { weight: 20, arbitrary: fc.record({ append: fc.constantFrom(0, 1, 7, 900, 30_000, 70_000) }) },
  { weight: 5, arbitrary: fc.record({ read: fc.nat(100) }) },
  { weight: 3, arbitrary: fc.record({ fail: fc.constantFrom('cut', 'losing answers') }) },
  { weight: 1, arbitrary: fc.record({ finish: fc.constantFrom('end', 'end', 'abort') }) },
);
const steps = fc.array(step, { minLength: 5, maxLength: 40, size: 'max' });

/** The rules of a log, stated over the list of all that was appended. */
class ReferenceLog {
  state = 'open';
  appended = [];

  constructor(kind) {
    this.countsBytes = kind === 'bytes';
  }

  get last() {
    return this.countsBytes ? this.appended.join('').length : this.appended.length;
  }

  /** A store may trim late, but never what fits. */
  get latestFirst() {
    const sizeFrom = (first) =>
      this.appended.slice(first).reduce((sum, event) => sum + event.length + BYTES_PER_EVENT, 0);
    return this.countsBytes
      ? 0
      : Math.max(
          this.appended.findIndex((_, at) => sizeFrom(at) <= MAX_BYTES),
          0,
        );
  }

  append(text) {
    if (this.state === 'open') this.appended.push(text);
    if (this.countsBytes && this.last > MAX_BYTES) this.finish('abort');
  }

  finish(how) {
    if (this.state === 'open') this.state = how === 'end' ? 'ended' : 'broken';
  }

  textFrom(cursor) {
    return this.countsBytes
      ? this.appended.join('').slice(cursor)
      : this.appended.slice(cursor).join('');
  }
}

let runs = 0;

async function expectSameAsReference(stores, network, kind, all) {
  const key = `log ${runs++}`;
  const logs = stores.map((store) => store.logs.at(key, key, () => 0));
  const writer = logs[0].open({ kind, maxBytes: MAX_BYTES, ttlMs: 3_600_000 });
  const reference = new ReferenceLog(kind);

  for (const [n, each] of [...all, { read: 0 }].entries()) {
    if ('append' in each) {
      const text = ''.padEnd(each.append, `<${n}>`);
      writer.append(text);
      reference.append(text);
    } else if (each.finish) {
      await until(() => writer[each.finish]().then(() => true));
      reference.finish(each.finish);
    } else if (each.fail) {
      network.state = each.fail;
      await writer.flush().catch(() => {});
      network.state = 'up';
    } else {
      await until(() => writer.flush().then(() => true));
      const after = Math.floor((reference.last * each.read) / 100);
      for (const log of logs) await expectPages(log, reference, after);
    }
  }
  await until(() => writer.end().then(() => true));
}

async function expectPages(log, reference, after) {
  const { state, first, last, chunks, next } = await until(() => log.read(after));
  expect(state).toBe(reference.state);
  if (state === 'broken') return;
  expect(last).toBe(reference.last);
  expect(first).toBeLessThanOrEqual(reference.latestFirst);
  const start = reference.textFrom(Math.max(after, first));
  expect(Buffer.concat(chunks).toString() + reference.textFrom(next) === start).toBe(true);
  const kept = Math.max(next, reference.latestFirst);
  expect((await until(() => readAll(log, kept))).text === reference.textFrom(kept)).toBe(true);
}

function agreement(stores, network, numRuns) {
  const property = fc.asyncProperty(kind, steps, (...given) =>
    expectSameAsReference(stores, network, ...given),
  );
  return fc.assert(property, { seed: SEED, numRuns, endOnFailure: true });
}

test("the memory store's logs agree with the reference", async () => {
  await expect(agreement([memoryStore()], {}, 150)).resolves.toBeUndefined();
}, 60_000);

for (const [name, start] of Object.entries({
  'one server': startRedis,
  'a Cluster': startCluster,
})) {
  describeRedis(`logs on ${name}`, () => {
    const redis = useRedis(start);

    test('agree with the reference, through lost commands and lost answers', async () => {
      const warning = jest.spyOn(process, 'emitWarning').mockImplementation(() => {});
      const client = await redis.client('ioredis');
      const network = unreliable(client);
      const stores = [await redis.store({ client }), await redis.store()];
      await expect(agreement(stores, network, 60)).resolves.toBeUndefined();
      warning.mockRestore();
    }, 120_000);
  });
}
