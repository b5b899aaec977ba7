// Runs the built package under load. Name some of the trials to run only those.
import assert from 'node:assert/strict';

const TRIALS = ['full', 'leaks', 'deploys'];
const chosen = process.argv.length > 2 ? process.argv.slice(2) : TRIALS;

setTimeout(() => assert.fail('The soak has hung.'), 1_200_000).unref();
for (const trial of chosen) {
  assert.ok(TRIALS.includes(trial), `The trials are ${TRIALS.join(', ')}.`);
  const startedAt = Date.now();
  await import(`./${trial}.mjs`);
  console.log(`Passed: ${trial}, in ${Math.round((Date.now() - startedAt) / 1000)} s.\n`);
}
