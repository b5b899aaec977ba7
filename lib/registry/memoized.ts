import { LRUCache } from 'lru-cache';

const MAX_TEXT_LENGTH = 128;

/** Remembers a function's results for the short texts that it has seen most lately. */
export function memoized<Result extends {}>(work: (text: string) => Result, maxEntries = 4096) {
  // With `max`, the cache would allocate all its room at once.
  const results = new LRUCache<string, Result>({ maxSize: maxEntries, sizeCalculation: () => 1 });
  return (text: string): Result => {
    if (text.length > MAX_TEXT_LENGTH) return work(text);
    let result = results.get(text);
    if (result !== undefined) return result;
    const copy = copyOf(text);
    results.set(copy, (result = work(copy)));
    return result;
  };
}

/** This makes V8 copy it. A slice of a long URL or header would keep all of that alive. */
export function copyOf(text: string): string {
  return ` ${text}`.slice(1);
}
