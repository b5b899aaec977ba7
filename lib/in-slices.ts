import { setImmediate as nextTurn } from 'node:timers/promises';

/** This is half of what one Redis server is sent at a time, which leaves the rest to requests. */
const SLICE = 256;

/**
 * Visits what may be thousands of items a slice at a time, and lets requests be served in between.
 * A slice is over once the promises that its visits return have resolved.
 */
export async function inSlices<Item>(items: Iterable<Item>, visit: (item: Item) => unknown) {
  const all = Array.from(items);
  for (let at = 0; at < all.length; at += SLICE) {
    if (at > 0) await nextTurn();
    await Promise.all(all.slice(at, at + SLICE).map((item) => visit(item)));
  }
}
