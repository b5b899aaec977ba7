export const stopwatch = { microseconds: 0 };

/** Wraps middleware, and adds up the time from its call until it calls `next`. */
export function timed(middleware) {
  return (req, res, next) => {
    const startedAt = performance.now();
    middleware(req, res, (error) => {
      stopwatch.microseconds += (performance.now() - startedAt) * 1000;
      next(error);
    });
  };
}
