/** A value that the memory store gives at once, and Redis gives later. */
export type Awaitable<T> = T | PromiseLike<T>;

export function isPending<T>(value: Awaitable<T>): value is PromiseLike<T> {
  return typeof (value as PromiseLike<T> | null | undefined)?.then === 'function';
}

/**
 * Like `then`, but creates no promise for a value that is ready. `onRejected` sees only a
 * rejection of `value`, never a throw from `onValue`.
 */
export function andThen<T, U>(
  value: Awaitable<T>,
  onValue: (value: T) => Awaitable<U>,
  onRejected?: (error: unknown) => Awaitable<U>,
): Awaitable<U> {
  return isPending(value) ? value.then(onValue, onRejected) : onValue(value);
}
