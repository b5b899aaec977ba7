import { Pending } from '../../pending.js';
import type { Argument } from './client.js';
import { newVersion, ownerIn } from './encoding.js';
import { PIECE_BYTES } from './lua/bulk.js';
import { Turnstile } from './turnstile.js';

/** A link of 100 Mbit/s carries this in 40 ms, which is all that a small operation waits behind. */
const MAX_BYTES_UNDER_WAY = 4 * PIECE_BYTES;
const MAX_TRANSFERS = 2;

/** A function of `lua/`, with the names of its keys. No parameter may be undefined. */
export interface Operation {
  name: string;
  keys: readonly string[];
  parameters: readonly unknown[];
  values: readonly Argument[];
}

type Send = <Result>(operation: Operation) => Promise<Result>;

/** The operation is to be run again, with this much room for its reply. */
export class TooLarge {
  constructor(readonly bytes: number) {}
}

/**
 * Moves what is large a little at a time, so that it never holds up the small operations that share
 * its connection. The time limit applies to each piece, and not to the wait for its turn.
 */
export class Bulk {
  readonly byOwner = new Pending<string>();
  readonly #bytes = new Turnstile(MAX_BYTES_UNDER_WAY);
  readonly #transfers = new Turnstile(MAX_TRANSFERS);

  constructor(private readonly timeoutMs: number) {}

  /** `bytes` is the length of the operation's values, or of its reply. */
  run<Result>(operation: Operation, bytes: number, send: Send): Promise<Result> {
    const owner = ownerIn(operation.keys[0] ?? '');
    return this.#run<Result>(owner, operation, bytes, send).finally(this.byOwner.begin(owner));
  }

  async #run<Result>(
    owner: string,
    operation: Operation,
    bytes: number,
    send: Send,
  ): Promise<Result> {
    if (bytes > PIECE_BYTES) {
      return this.#transfers.pass(owner, 1, () => this.#transfer(owner, operation, send));
    }
    const parameters = [operation.name, ...operation.parameters];
    try {
      return await this.#pace(owner, bytes, () =>
        send({ ...operation, name: 'withLargeReply', parameters }),
      );
    } catch (error) {
      if (error instanceof TooLarge) return this.#run(owner, operation, error.bytes, send);
      throw error;
    }
  }

  async #transfer<Result>(owner: string, operation: Operation, send: Send): Promise<Result> {
    const keys = [`transfer:${newVersion()}`];
    const step = <Reply>(name: string, parameters: unknown[], values: Buffer[] = []) =>
      this.#pace(owner, PIECE_BYTES, () => send<Reply>({ name, keys, parameters, values }));

    const values = operation.values.map((each) =>
      typeof each === 'string' ? Buffer.from(each) : each,
    );
    const whole = values.length === 1 ? values[0]! : Buffer.concat(values);
    for (let from = 0; from < whole.length; from += PIECE_BYTES) {
      await step('upload', [from], [whole.subarray(from, from + PIECE_BYTES)]);
    }

    const [spilled, result] = await send<[number, Result]>({
      name: 'transfer',
      keys: [...keys, ...operation.keys],
      parameters: [values.map(({ length }) => length), operation.name, ...operation.parameters],
      values: [],
    });

    const reply = Buffer.allocUnsafe(Number(spilled));
    for (let from = 0; from < reply.length; from += PIECE_BYTES) {
      const length = Math.min(reply.length - from, PIECE_BYTES);
      (await step<Buffer>('download', [from, length, from + length === reply.length])).copy(
        reply,
        from,
      );
    }
    return withBytes(result, reply) as Result;
  }

  /** Halves what may be under way when a piece is slow, and lets it grow again while none is. */
  #pace<Result>(owner: string, bytes: number, send: () => Promise<Result>): Promise<Result> {
    const turnstile = this.#bytes;
    return turnstile.pass(owner, bytes, () => {
      const sentAt = performance.now();
      return send().finally(() => {
        const slow = performance.now() - sentAt > this.timeoutMs / 4;
        const room = slow ? turnstile.room / 2 : turnstile.room + bytes / 8;
        turnstile.room = Math.min(room, MAX_BYTES_UNDER_WAY);
      });
    });
  }
}

/** A null in a reply stands for the bytes that were fetched in pieces. */
function withBytes(reply: unknown, bytes: Buffer): unknown {
  return Array.isArray(reply) ? reply.map((each) => withBytes(each, bytes)) : (reply ?? bytes);
}
