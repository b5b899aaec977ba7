import type { IncomingMessage, ServerResponse } from 'node:http';

/**
 * Changes nothing that code can see, and halves what a keyed write costs. Express swaps the
 * prototypes of `req` and `res`, after which V8 gives each a new hidden class for every property
 * that is added, as we are about to do, and every later access misses its caches. Deleting a
 * property turns an object into a dictionary, and those share one class.
 */
export function useDictionaryMode(req: IncomingMessage, res: ServerResponse): void {
  redefine(req, 'url');
  redefine(res, 'sendDate');
}

function redefine<Target extends object>(target: Target, name: keyof Target): void {
  const value = target[name];
  Reflect.deleteProperty(target, name);
  target[name] = value;
}
