let serial = 0;

/** Calls `step` with a new number each time, from several lanes, until either limit is reached. */
export async function repeat(step, { ms = 600_000, count = 5_000_000, lanes = 1 }) {
  const startedAt = performance.now();
  let done = 0;
  async function lane() {
    while (done < count && performance.now() - startedAt < ms) {
      done += 1;
      await step(serial++);
    }
  }
  await Promise.all(Array.from({ length: lanes }, lane));
  return { count: done, seconds: (performance.now() - startedAt) / 1000 };
}
