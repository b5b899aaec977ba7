import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

setFlagsFromString('--expose-gc');
const collect = runInNewContext('gc');

/** How many bytes of the heap are still in use after the work that were not before it. */
export async function heapGrowth(work) {
  const used = () => (collect(), process.memoryUsage().heapUsed);
  const before = used();
  await work();
  return used() - before;
}
