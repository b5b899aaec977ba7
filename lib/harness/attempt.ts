import { type Awaitable, isPending } from '../awaitable.js';

/** Catches a throw and a rejection alike, and creates no promise for work that is done at once. */
export function attempt<T, U>(
  work: () => Awaitable<T>,
  onError: (error: unknown) => U,
): Awaitable<T | U> {
  let result: Awaitable<T>;
  try {
    result = work();
  } catch (error) {
    return onError(error);
  }
  return isPending(result) ? result.then(undefined, onError) : result;
}
