// Replaces three instances in turn under mixed traffic, and then fails Redis over. Each handler
// writes its side effect to a ledger, which is compared with what the clients were told.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { require } from 'tsx/cjs/api';
import { startBalancer } from './balancer.mjs';
import { startChild } from './child.mjs';
import { inLanes } from './client.mjs';
import { REFUSED_FOR_GOOD, trafficTo } from './deploys-traffic.mjs';

const { startRedis, until } = require('../support/redis-server.ts', import.meta.url);

const LANES = { write: 24, turn: 12, hooks: 4, mcpSession: 12, mcpStateless: 12 };
/** How many visits end between one step and the next. */
const VISITS_PER_STEP = 200;
/** For the replica's lag before a failover, and for the instances to hear of it afterwards. */
const MARGIN_MS = 2000;

const folder = mkdtempSync(join(tmpdir(), 'sessionward-soak-'));
const ledger = join(folder, 'ledger');
const servers = [];
const closeRedis = () => Promise.all(servers.splice(0).map((server) => server.close()));
process.on('exit', () => {
  void closeRedis();
  rmSync(folder, { recursive: true, force: true });
});

async function startSentinel() {
  const start = async (settings) => (servers.push(await startRedis(settings)), servers.at(-1));
  const options = ['--repl-diskless-sync-delay', 0, '--repl-ping-replica-period', 1];
  const master = await start({ options });
  const replica = await start({ options: ['--replicaof', '127.0.0.1', master.port] });
  await until(async () => /link_status:up/.test(await replica.command('INFO')));
  const sentinel = await start({ sentinel: `sentinel monitor soak 127.0.0.1 ${master.port} 1\n` });
  await until(async () =>
    /link-status,ok/.test(await sentinel.command('SENTINEL', 'REPLICAS', 'soak')),
  );
  return sentinel;
}

/** Resolves to the time in which the manual allows a write to be lost. */
async function failOver() {
  const listener = new Redis({ host: '127.0.0.1', port: sentinel.port });
  await listener.subscribe('+switch-master');
  const announced = once(listener, 'message');
  const from = Date.now() - MARGIN_MS;
  await until(() => sentinel.command('SENTINEL', 'FAILOVER', 'soak'));
  await announced;
  listener.disconnect();
  await sleep(MARGIN_MS);
  return { from, to: Date.now() };
}

async function startInstance() {
  const instance = await startChild('deploys-server.mjs', { sentinelPort: sentinel.port, ledger });
  balancer.add(instance.port);
  return instance;
}

/** Keeps each lane busy, and returns the function that waits for their last visits. */
function startTraffic() {
  const state = { running: true };
  const lanes = Object.entries(LANES).flatMap(([kind, count]) =>
    Array.from({ length: count }, async () => {
      while (state.running) {
        const visit = { kind, id: visits.length, startedAt: Date.now() };
        visits.push(visit);
        try {
          visit.receipt = await traffic.visits[kind](visit.id);
        } catch (error) {
          visit.error = error.message;
          await sleep(100);
        }
        visit.endedAt = Date.now();
      }
    }),
  );
  return () => ((state.running = false), Promise.all(lanes));
}

function moreVisits() {
  const count = visits.length + VISITS_PER_STEP;
  return until(() => visits.length >= count);
}

const readLedger = () =>
  readFileSync(ledger, 'utf8')
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));

/** Asks for each write again, and returns the visits that did not run once and get that answer. */
async function audit(audited) {
  const writes = audited.filter(({ kind }) => kind === 'write');
  await inLanes(16, writes.length, async (n) => {
    writes[n].replayed = await traffic.replay(writes[n].id).catch((error) => error.message);
  });
  const effects = readLedger();
  return audited
    .map((visit) => ({ ...visit, runs: effects.filter(({ id }) => id === visit.id) }))
    .filter(({ kind, error, receipt, replayed = receipt, runs }) => {
      if (error || kind === 'hooks') return error;
      return runs.length !== 1 || runs[0].receipt !== receipt || replayed !== receipt;
    });
}

const sentinel = await startSentinel();
const balancer = await startBalancer();
const traffic = trafficTo(balancer.port);
const visits = [];
const instances = [await startInstance(), await startInstance(), await startInstance()];
const news = traffic.followNews();

let stopTraffic = startTraffic();
for (const [at, old] of instances.entries()) {
  await moreVisits();
  const signalledAt = Date.now();
  await old.terminate();
  balancer.remove(old.port);
  console.log(`Instance ${at + 1} exited ${Date.now() - signalledAt} ms after SIGTERM.`);
  instances[at] = await startInstance();
}
await moreVisits();
await stopTraffic();

assert.deepEqual(await audit(visits), [], 'The deploys lost or repeated work.');
const warnings = readLedger().filter(({ warning }) => warning);
assert.deepEqual(warnings, []);
const written = visits.filter(({ kind }) => kind === 'write').map(({ id }) => id);
await until(() => news.events.length >= written.length);
assert.deepEqual(
  news.events.map(({ data }) => data).toSorted((a, b) => a - b),
  written,
);
assert.ok(news.connections > 1, 'No deploy made the viewer resume.');
news.following = false;
console.log(`Through the deploys, all ${visits.length} visits ran once and had their answers.`);

const deployed = visits.length;
stopTraffic = startTraffic();
await Promise.all([moreVisits(), sleep(2 * MARGIN_MS)]);
const risk = await failOver();
await moreVisits();
await stopTraffic();

const atRisk = ({ startedAt, endedAt }) => startedAt <= risk.to && endedAt >= risk.from;
const faults = await audit(visits);
assert.deepEqual(
  faults.filter((visit) => !atRisk(visit)),
  [],
  'Work away from the failover suffered.',
);
const stuck = faults.filter(({ error, replayed }) => [error, replayed].includes(REFUSED_FOR_GOOD));
assert.deepEqual(stuck, [], 'The failover left keys in progress.');
const ranTwice = faults.filter(({ runs }) => runs.length > 1).length;
console.log(
  `Of ${visits.length - deployed} more, ${visits.filter(atRisk).length} met the failover's ` +
    `${risk.to - risk.from} ms: ${ranTwice} ran twice, and ${faults.length - ranTwice} lost an answer.`,
);

await Promise.all(instances.map((instance) => instance.terminate()));
traffic.close();
balancer.close();
await closeRedis();
