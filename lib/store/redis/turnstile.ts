/** Runs one job of each owner in rotation: as many at once as there is room for, and at least one. */
export class Turnstile {
  #taken = 0;
  readonly #waiting = new Map<string, Set<{ weight: number; start: () => void }>>();

  constructor(public room: number) {}

  async pass<Result>(owner: string, weight: number, job: () => Promise<Result>): Promise<Result> {
    await new Promise<void>((start) => {
      const jobs = this.#waiting.get(owner) ?? new Set();
      this.#waiting.set(owner, jobs.add({ weight, start }));
      this.#admit();
    });
    try {
      return await job();
    } finally {
      this.#taken -= weight;
      this.#admit();
    }
  }

  #admit(): void {
    for (const [owner, jobs] of this.#waiting) {
      const next = jobs.values().next().value!;
      if (this.#taken > 0 && this.#taken + next.weight > this.room) return;
      jobs.delete(next);
      this.#waiting.delete(owner);
      if (jobs.size > 0) this.#waiting.set(owner, jobs);
      this.#taken += next.weight;
      next.start();
    }
  }
}
