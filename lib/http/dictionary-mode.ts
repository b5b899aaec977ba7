import type { IncomingMessage, ServerResponse } from 'node:http';

/** From Node 24, V8 copes with those classes, and a dictionary is the slower of the two. */
const HELPS = Number.parseInt(process.versions.v8, 10) < 13;

/**
 * Changes nothing that code can see, and makes the rest of the request cheaper. Express swaps the
 * prototypes of `req` and `res`, after which V8 gives each a new hidden class for every property
 * that is added, and every later access misses its caches. Deleting a property turns an object
 * into a dictionary, and those share one class.
 */
export function useDictionaryMode(req: IncomingMessage, res: ServerResponse): void {
  if (!HELPS) return;
  redefine(req, 'url');
  redefine(res, 'sendDate');
}

function redefine<Target extends object>(target: Target, name: keyof Target): void {
  const value = target[name];
  Reflect.deleteProperty(target, name);
  target[name] = value;
}
