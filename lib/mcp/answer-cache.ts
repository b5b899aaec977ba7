import { LRUCache } from 'lru-cache';
import { isList, jsonOf, type Outcome, type RpcRequest } from './protocol/messages.js';

const MAX_CHARACTERS = 16 * 2 ** 20;
const MAX_ANSWERS = 10_000;

/** The handshakes and lists of reusable servers, as JSON that is ready to send. */
export class AnswerCache {
  /** Counts list changes. What a server built before the latest one says is not kept. */
  generation = 0;
  readonly #answers: LRUCache<string, string>;

  constructor(now: () => number, ttlMs: number) {
    this.#answers = new LRUCache({
      max: MAX_ANSWERS,
      maxSize: MAX_CHARACTERS,
      sizeCalculation: (json, key) => json.length + key.length,
      ttl: ttlMs,
      ttlResolution: 0,
      perf: { now },
    });
  }

  get(key: string): string | undefined {
    return this.#answers.get(key);
  }

  keep(key: string, { result }: Outcome, generation: number): void {
    const json = generation === this.generation ? jsonOf(result) : undefined;
    if (json !== undefined) this.#answers.set(key, json);
  }

  clear(): void {
    this.generation += 1;
    this.#answers.clear();
  }
}

/** The first page of a list, or the stateless handshake. Any parameter might change the answer. */
export function isCacheable({ method, params = {} }: RpcRequest): boolean {
  if (!isList(method) && method !== 'server/discover') return false;
  return Object.keys(params).every((name) => name === '_meta');
}
