import { setImmediate as nextTurn } from 'node:timers/promises';

const SLICE = 256;

/** Visits each item, and lets requests be served in between, since there may be thousands. */
export async function inSlices<Item>(items: Iterable<Item>, visit: (item: Item) => void) {
  for (const [at, item] of Array.from(items).entries()) {
    if (at > 0 && at % SLICE === 0) await nextTurn();
    visit(item);
  }
}
