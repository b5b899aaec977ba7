/** How much each holder has of something that all share. One that has none takes no memory. */
export class Totals {
  sum = 0;
  readonly #byHolder = new Map<string, number>();

  of(holder: string): number {
    return this.#byHolder.get(holder) ?? 0;
  }

  add(holder: string, amount: number): void {
    const total = this.of(holder) + amount;
    if (total === 0) this.#byHolder.delete(holder);
    else this.#byHolder.set(holder, total);
    this.sum += amount;
  }
}
