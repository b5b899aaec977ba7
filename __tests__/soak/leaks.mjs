// Mixed, unkind traffic through all the parts, under a heap cap. The heap must level off.
import assert from 'node:assert/strict';
import { startChild } from './child.mjs';
import { inLanes } from './client.mjs';
import { trafficTo } from './leaks-traffic.mjs';

const ROUNDS = 8;
const VISITS_PER_ROUND = 2800;
const LANES = 12;
const HEAP_CAP_MB = 128;
/** From the middle of the run to its end. A leak of 300 bytes a visit would exceed it. */
const MAX_GROWTH_MB = 3;

const server = await startChild('leaks-server.mjs', { visits: ROUNDS * VISITS_PER_ROUND }, [
  '--expose-gc',
  `--max-old-space-size=${HEAP_CAP_MB}`,
]);
const traffic = trafficTo(server.port);
const { visits } = traffic;
const reports = [];
for (let round = 0, serial = 0; round < ROUNDS; round += 1) {
  await inLanes(LANES, VISITS_PER_ROUND, () => visits[serial % visits.length](serial++));
  reports.push(await server.report());
  console.log(`${serial} visits: ${reports.at(-1).megabytes.toFixed(1)} MB`);
}

const { ranTwice, decisions } = reports.at(-1);
console.log(decisions);
assert.equal(ranTwice, 0, 'An accepted write ran twice.');
for (const name of ['idempotency replay', 'mcp evict', 'mcp rebuild']) {
  const caused = Object.keys(decisions).some((each) => each.startsWith(name));
  assert.ok(caused, `The traffic caused no ${name}.`);
}
const least = (some) => Math.min(...some.map(({ megabytes }) => megabytes));
const growth = least(reports.slice(-2)) - least(reports.slice(ROUNDS / 2 - 2, ROUNDS / 2));
assert.ok(growth < MAX_GROWTH_MB, `The heap grew by ${growth.toFixed(1)} MB.`);

await Promise.all([server.terminate(), traffic.readHeldStreams()]);
console.log('The heap levelled off, and the server exited by itself.');
