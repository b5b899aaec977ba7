// Mixed, unkind traffic through all four parts of the built package, under a heap cap.
import assert from 'node:assert/strict';
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { trafficTo } from './traffic.mjs';

const ROUNDS = 8;
const VISITS_PER_ROUND = 4200;
const LANES = 12;
const HEAP_CAP_MB = 128;
/** From the middle of the run to its end. A leak of 200 bytes a visit would exceed it. */
const MAX_GROWTH_MB = 3;

const server = fork(new URL('server.mjs', import.meta.url), [String(ROUNDS * VISITS_PER_ROUND)], {
  execArgv: ['--expose-gc', `--max-old-space-size=${HEAP_CAP_MB}`],
});
const exited = once(server, 'exit');
process.on('exit', () => server.kill('SIGKILL'));
setTimeout(() => assert.fail('The soak has hung.'), 900_000).unref();

async function answer() {
  const failure = exited.then(([code]) => assert.fail(`The server exited with ${code}.`));
  return (await Promise.race([once(server, 'message'), failure]))[0];
}

const traffic = trafficTo(await answer());
const { visits } = traffic;
const reports = [];
for (let round = 1, serial = 0; round <= ROUNDS; round += 1) {
  const lane = async () => {
    while (serial < round * VISITS_PER_ROUND) await visits[serial % visits.length](serial++);
  };
  await Promise.all(Array.from({ length: LANES }, lane));
  server.send('report');
  reports.push(await answer());
  console.log(`${serial} visits: ${reports.at(-1).megabytes.toFixed(1)} MB`);
}

const { ranTwice, decisions } = reports.at(-1);
console.log(decisions);
assert.equal(ranTwice, 0, 'An accepted write ran twice.');
for (const name of ['idempotency replay', 'mcp evict', 'mcp rebuild']) {
  assert.ok(decisions[name] > 0, `The traffic caused no ${name}.`);
}
const least = (some) => Math.min(...some.map(({ megabytes }) => megabytes));
const growth = least(reports.slice(-2)) - least(reports.slice(ROUNDS / 2 - 2, ROUNDS / 2));
assert.ok(growth < MAX_GROWTH_MB, `The heap grew by ${growth.toFixed(1)} MB.`);

setTimeout(() => assert.fail('The server outlived registry.close().'), 30_000).unref();
server.disconnect();
await traffic.readHeldStreams();
assert.deepEqual(await exited, [0, null]);
console.log('The heap levelled off, and the server exited by itself.');
