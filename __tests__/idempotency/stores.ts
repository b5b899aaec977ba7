import { jest } from '@jest/globals';
import { memoryStore } from 'sessionward';
import { remoteStore } from '../support/remote-store.js';

const RENEW_EVERY_MS = 2000;

export const STORES = [
  ['the memory store', () => memoryStore()],
  ['a remote store', () => remoteStore().store],
];

/** Takes over the timers that tend claims. The returned function makes one instance's tick. */
export function manualTending() {
  const { setInterval } = globalThis;
  const ticks = [];
  jest.spyOn(globalThis, 'setInterval').mockImplementation((tick, ms) => {
    if (ms !== RENEW_EVERY_MS) return setInterval(tick, ms);
    ticks.push(tick);
    return setInterval(() => {}, ms);
  });
  return (instance = ticks.length - 1) => ticks[instance]?.();
}
