/**
 * Runs a job one at a time. All who ask while it is running share the next run, which therefore
 * sees everything that they did before asking.
 */
export class SerialJob<Result> {
  #latest: Promise<unknown> = Promise.resolve();
  #queued: Promise<Result> | undefined;
  #unfinished = 0;

  constructor(
    private readonly job: () => Promise<Result>,
    private readonly onFailure: () => void,
  ) {}

  get idle(): boolean {
    return this.#unfinished === 0;
  }

  /** The promise may be ignored, since `onFailure` hears of a rejection. */
  run(): Promise<Result> {
    if (this.#queued) return this.#queued;
    this.#unfinished += 1;
    const run = this.#latest.then(() => {
      this.#queued = undefined;
      return this.job();
    });
    this.#latest = run.catch(this.onFailure).then(() => (this.#unfinished -= 1));
    return (this.#queued = run);
  }
}
