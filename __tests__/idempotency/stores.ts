import { jest } from '@jest/globals';
import { memoryStore, StoreUnavailableError } from 'sessionward';

/**
 * One instance's link to a shared store: every answer comes later, as a remote store's does.
 * Setting `down` makes it fail, and `gate` holds writes back until that promise settles.
 */
export function remoteStore(backing = memoryStore()) {
  const link = { down: false, gate: Promise.resolve() };
  const later =
    (operation) =>
    async (...args) => {
      await new Promise(setImmediate);
      await link.gate;
      if (link.down) throw new StoreUnavailableError('down');
      return operation(...args);
    };
  const records = (name, limits) => {
    const share = backing.records(name, limits);
    const operations = ['read', 'write', 'delete', 'list', 'usage'];
    return Object.fromEntries(operations.map((each) => [each, later(share[each].bind(share))]));
  };
  return Object.assign(link, backing, { shared: true, records });
}

export const STORES = [
  ['the memory store', () => memoryStore()],
  ['a remote store', () => remoteStore()],
];

/** Takes over the timers that tend claims. The returned function makes one instance's tick. */
export function manualTending() {
  const { setInterval } = globalThis;
  const ticks = [];
  jest.spyOn(globalThis, 'setInterval').mockImplementation((tick, ms) => {
    ticks.push(tick);
    return setInterval(() => {}, ms);
  });
  return (instance = ticks.length - 1) => ticks[instance]?.();
}
