import { StoreUnavailableError } from 'sessionward';

/**
 * One instance's view of a store that behaves as a remote one: every answer comes later, and none
 * comes while `link.down`. While `link.deaf`, published messages pass it by.
 */
export function remoteView(store) {
  const link = { down: false, deaf: false };
  const later =
    (target, name) =>
    async (...args) => {
      await new Promise(setImmediate);
      if (link.down) throw new StoreUnavailableError('The link is down.');
      return target[name](...args);
    };
  const remote = (target, names) =>
    Object.fromEntries(names.map((name) => [name, later(target, name)]));
  const view = {
    ...store,
    ...remote(store, ['dropSession', 'publish']),
    shared: true,
    counters: remote(store.counters, ['charge', 'dropSession', 'usage']),
    records: (name, limits) =>
      remote(store.records(name, limits), ['read', 'write', 'delete', 'list', 'usage']),
    subscribe: (channel, listener) =>
      store.subscribe(channel, (message) => link.down || link.deaf || listener(message)),
  };
  return { store: view, link };
}
