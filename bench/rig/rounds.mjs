import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { clientOf } from './client.mjs';
import { repeat } from './repeat.mjs';

const { ONLY, PROFILE, QUICK } = process.env;
const WARM_UP_MS = QUICK ? 2500 : 5000;
const ROUNDS = QUICK ? 9 : 21;
const ROUND_MS = 200;

/** Runs a case's contestants in turn, round after round, and returns the samples of each. */
export async function runCase(suiteName, suite, benchCase) {
  const contestants = [];
  try {
    for (const [name, setup] of Object.entries(benchCase.contestants)) {
      if (ONLY && !new RegExp(ONLY).test(name)) continue;
      const contestant = launch(suiteName, name, { ...benchCase.setup, ...setup });
      contestants.push(contestant);
      await contestant.connect(suite, benchCase.lanes);
    }
    const sample = benchCase.measure === 'heap' ? sampleHeap : sampleTime;
    await sample(contestants, benchCase);
    return contestants.map(({ name, samples, stalls }) => ({ name, samples, stalls }));
  } finally {
    await Promise.all(contestants.map((contestant) => contestant.stop()));
  }
}

async function sampleHeap(contestants, { count }) {
  for (const contestant of contestants) {
    const before = await contestant.ask('heap');
    await contestant.work({ count });
    contestant.samples.push(((await contestant.ask('heap')) - before) / 1e6);
  }
}

/** `per` is how many of what is measured, such as tokens, one step holds. */
async function sampleTime(contestants, { measure, rounds = ROUNDS, per = 1 }) {
  for (const contestant of contestants) await contestant.work({ ms: WARM_UP_MS });
  for (let round = 0; round < Math.min(rounds, ROUNDS); round += 1) {
    for (const contestant of round % 2 ? contestants.toReversed() : contestants) {
      const before = await contestant.ask('usage');
      const { count, seconds } = await contestant.work({ ms: ROUND_MS });
      const after = await contestant.ask('usage');
      if (measure === 'rate') contestant.samples.push(count / seconds);
      else if (measure === 'wall') contestant.samples.push((seconds * 1000) / count);
      else contestant.samples.push((after[measure] - before[measure]) / count / per);
      contestant.stalls.push(after.stallMs);
    }
  }
}

function launch(suiteName, name, setup) {
  const file = `${name.replaceAll(/\W+/g, '-')}.cpuprofile`;
  const profiling = ['--cpu-prof', `--cpu-prof-dir=${PROFILE}`, `--cpu-prof-name=${file}`];
  const child = fork(
    join(import.meta.dirname, 'contestant.mjs'),
    [suiteName, JSON.stringify(setup)],
    {
      execArgv: ['--expose-gc', '--max-old-space-size=8192', ...(PROFILE ? profiling : [])],
      env: { ...process.env, NODE_ENV: 'production' },
      stdio: ['ignore', 'ignore', 'inherit', 'ipc'],
    },
  );
  const exited = once(child, 'exit');
  const answer = async () => {
    const failure = exited.then(() => Promise.reject(new Error(`${name} has exited.`)));
    return (await Promise.race([once(child, 'message'), failure]))[0];
  };

  return {
    name,
    samples: [],
    /** The longest that its event loop was held in each round. */
    stalls: [],
    ask(command, limits) {
      child.send({ command, limits });
      return answer();
    },
    async connect(suite, lanes) {
      const { port } = await answer();
      const step = port && (await suite.drive(setup, clientOf(port)));
      this.work = step
        ? (limits) => repeat(step, { ...limits, lanes: lanes ?? 8 })
        : (limits) => this.ask('repeat', { ...limits, lanes });
    },
    async stop() {
      if (child.connected) child.disconnect();
      await exited;
    },
  };
}
