import type { Argument, Driver } from './client.js';
import type { Script } from './script.js';

/** The keys under one hash tag, and so on one server, with what is known of that server's clock. */
export class Shard {
  /**
   * `root` names no key. Declaring it beside a second name makes a Cluster answer TRYAGAIN while
   * the slot is migrating, where a script would otherwise see only the keys on one side.
   */
  readonly #keys: string[];
  readonly #driver: Driver;
  /** Redis's clock less `performance.now()`. Each reply corrects this first guess. */
  #clockOffset = Date.now() - performance.now();

  constructor(driver: Driver, root: string) {
    this.#driver = driver;
    this.#keys = [root, `${root}shares`];
  }

  /** Redis runs the script only if it arrives by `deadline`, an instant of `performance.now()`. */
  async send(script: Script, args: Argument[], deadline: number): Promise<unknown> {
    let sentAt = performance.now();
    while (sentAt < deadline) {
      const stamped = [String(Math.floor(deadline + this.#clockOffset)), ...args];
      const reply = (await this.#evaluate(script, stamped, deadline)) as [number, unknown?];
      const receivedAt = performance.now();
      // Redis read its clock between those two instants, and rounded it down.
      const clock = Number(reply[0]);
      const atLeast = Math.max(this.#clockOffset, clock - receivedAt);
      this.#clockOffset = Math.min(atLeast, clock + 1 - sentAt);
      if (reply.length > 1) return reply[1];
      // Turned away as late. If there is time left, it was the offset that was wrong.
      sentAt = receivedAt;
    }
    throw new Error('the command reached it too late');
  }

  #evaluate({ sha, source }: Script, args: Argument[], deadline: number): Promise<unknown> {
    if (sha === undefined) return this.#driver.eval(source, this.#keys, args);
    return this.#driver.evalSha(sha, this.#keys, args).catch((error: Error) => {
      if (!error.message.startsWith('NOSCRIPT') || performance.now() > deadline) throw error;
      return this.#driver.eval(source, this.#keys, args);
    });
  }
}
