import { Totals } from './totals.js';

/** Room for all of one registry's answers that are still being written. */
const MAX_OPEN_BYTES = 128 * 2 ** 20;

interface Recorded {
  readonly holder: string;
  /** Gives its recording up, and discharges it. */
  lose(): void;
}

/** Bounds the memory of answers that the store does not hold yet. */
export class OpenRecordings {
  readonly #sizes = new Map<Recorded, number>();
  readonly #byHolder = new Totals();

  get bytes(): number {
    return this.#byHolder.sum;
  }

  /** Sets an answer's size. Past the limit, the heaviest holder loses its largest. */
  charge(answer: Recorded, size: number): void {
    this.#byHolder.add(answer.holder, size - (this.#sizes.get(answer) ?? 0));
    this.#sizes.set(answer, size);
    while (this.bytes > MAX_OPEN_BYTES) {
      [...this.#sizes.keys()].reduce((a, b) => (this.#outweighs(b, a) ? b : a)).lose();
    }
  }

  discharge(answer: Recorded): void {
    const size = this.#sizes.get(answer);
    if (size === undefined) return;
    this.#byHolder.add(answer.holder, -size);
    this.#sizes.delete(answer);
  }

  #outweighs(a: Recorded, b: Recorded): boolean {
    const byHolder = this.#byHolder.of(a.holder) - this.#byHolder.of(b.holder);
    return (byHolder || this.#sizes.get(a)! - this.#sizes.get(b)!) > 0;
  }
}
