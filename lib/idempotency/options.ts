import { constants } from 'node:buffer';
import { METHODS } from 'node:http';
import { z } from 'zod';
import { callback, headerName, parseOptions, positiveInteger, timerMs } from '../options.js';
import { type Registry, registryOption } from '../registry/registry.js';
import { DEFAULT_BODY_FIELD } from './key.js';

export interface IdempotencyKeyOptions {
  /** Default: `defaultRegistry`. */
  registry?: Registry;
  /** The header that carries the key. Default: `Idempotency-Key`. */
  header?: string;
  /** The body field that carries the key, or false for none. Default: `idempotencyKey`. */
  bodyField?: string | false;
  /** Requests with any other method pass untouched. Default: POST, PATCH, PUT and DELETE. */
  methods?: readonly string[];
  /** Refuses a write that has no key. Default: false. */
  required?: boolean;
  /** How long an answer is kept. Default: 10 minutes. */
  ttlMs?: number;
  /** How many of its newest keys a session keeps. Default: 200. */
  maxKeysPerSession?: number;
  /**
   * Whether an answer with this status is kept. Any other frees the key. Default: those below 400.
   *
   * @example
   * remember: () => true // failures too, as Stripe does
   */
  remember?: (status: number) => boolean;
  /** How long a duplicate waits for the first answer to begin. Default: 10 s. */
  waitMs?: number;
  /** A larger answer is sent but not kept, and its retry gets a 409. Default: 8 MiB. */
  maxResponseBytes?: number;
}

const method = z
  .string()
  .toUpperCase()
  .refine((name) => METHODS.includes(name), 'expected an HTTP method');

const schema = z.strictObject({
  registry: registryOption,
  header: headerName.default('idempotency-key'),
  bodyField: z
    .union([z.string().min(1), z.literal(false)], 'expected a field name, or false')
    .default(DEFAULT_BODY_FIELD),
  methods: z.array(method).min(1).default(['POST', 'PATCH', 'PUT', 'DELETE']),
  required: z.boolean().default(false),
  ttlMs: positiveInteger.default(10 * 60_000),
  maxKeysPerSession: positiveInteger.default(200),
  remember: callback<(status: number) => boolean>().optional(),
  waitMs: timerMs.default(10_000),
  maxResponseBytes: positiveInteger.max(constants.MAX_LENGTH).default(8 * 2 ** 20),
});

export type IdempotencySettings = ReturnType<typeof parseIdempotencyOptions>;

export function parseIdempotencyOptions(options: IdempotencyKeyOptions | undefined) {
  const { registry: core, ...given } = parseOptions('idempotencyKey', schema, options);
  return { ...given, core };
}
