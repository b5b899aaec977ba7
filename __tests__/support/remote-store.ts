import { memoryStore, StoreUnavailableError } from 'sessionward';

/**
 * One instance's view of a store that behaves as a remote one: every answer comes later, and none
 * comes while `link.down`. `link.gate` holds operations back until that promise settles, and while
 * `link.deaf`, published messages pass this instance by. Logs are read and written in the backing
 * store at once, so their outages and deaths are tested on a real Redis.
 */
export function remoteStore(backing = memoryStore()) {
  const link = { down: false, deaf: false, gate: Promise.resolve() };
  const later =
    (target, name) =>
    async (...args) => {
      await new Promise(setImmediate);
      await link.gate;
      if (link.down) throw new StoreUnavailableError('The link is down.');
      return target[name](...args);
    };
  const remote = (target, names) =>
    Object.fromEntries(names.map((name) => [name, later(target, name)]));

  const store = {
    ...backing,
    ...remote(backing, ['dropSession', 'publish']),
    shared: true,
    counters: remote(backing.counters, ['charge', 'refund', 'dropSession', 'drop', 'usage']),
    records: (name, limits) =>
      remote(backing.records(name, limits), ['read', 'write', 'delete', 'list', 'usage']),
    subscribe: (channel, listener) =>
      backing.subscribe(channel, (message) => link.down || link.deaf || listener(message)),
  };
  return { store, link };
}
