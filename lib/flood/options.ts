import type { NextFunction, Request, Response } from 'express';
import * as z from 'zod';
import type { Awaitable } from '../awaitable.js';
import { callback, headerName, optionError, parseOptions, positiveInteger } from '../options.js';
import type { Caller } from '../registry/caller.js';
import type { Core } from '../registry/core.js';
import type { Id } from '../registry/identity.js';
import { type Registry, registryOption } from '../registry/registry.js';

/** The call that a cost or a limit is asked about. */
export interface FloodCall {
  caller: Caller;
  /** Undefined where `record` or `peek` was given a plain caller. */
  req: Request | undefined;
  /** In the routers: the tool's name, without its MCP server's prefix. */
  tool: string | undefined;
}

/** A whole number, or a function that works it out for each call. */
export type Amount<Value = number> = Value | ((call: FloodCall) => Awaitable<Value>);

export interface FloodGuardOptions {
  /** Default: `defaultRegistry`. */
  registry?: Registry;
  /** A window starts at an agent's first call and lasts this long. Default: 60 s. */
  windowMs?: number;
  /** Windows follow the calendar, in UTC, in place of `windowMs`. */
  resets?: 'day' | 'month';
  /** With `'principal'`, all of a user's sessions and agents share one budget. Default: `'agent'`. */
  per?: 'agent' | 'principal';
  /**
   * What one call spends. Default: 1.
   *
   * @example
   * cost: ({ req }) => req?.body.maxTokens ?? 1000
   */
  cost?: Amount;
  /**
   * What may be spent in a window. Default: 120.
   *
   * @example
   * blockAfter: async ({ caller }) => (await planOf(caller.principal)).tokens
   */
  blockAfter?: Amount;
  /** Past this, calls have `req.flood.softCapped`. Default: half of `blockAfter`. */
  softCapAfter?: Amount;
  /**
   * What all the agents of one principal may spend in a window, or of one address where there is no
   * principal. False removes the ceiling. Default: 10 × `blockAfter`.
   */
  principalLimit?: Amount<number | false>;
  /** This many identical calls in a row by one agent pass. Default: any number. */
  repeatLimit?: number;
  /** A header that names the agent, in place of the caller's session and agent. */
  header?: string;
  /**
   * Names the agent, in place of the caller's session and agent. The ceiling still applies.
   *
   * @example
   * key: (req) => req.body.workerId
   */
  key?: (req: Request) => Awaitable<Id>;
  /**
   * Lets a request through uncharged.
   *
   * @example
   * skip: (req) => req.path === '/healthz'
   */
  skip?: (req: Request) => Awaitable<boolean>;
  /**
   * Answers a blocked request in place of the 429. `Retry-After` is set already.
   *
   * @example
   * onBlocked: (req, res) => res.status(429).json({ waitMs: req.flood?.retryAfterMs })
   */
  onBlocked?: (req: Request, res: Response, next: NextFunction) => unknown;
  /** Counts and reports, but never refuses. Default: false. */
  dryRun?: boolean;
  /**
   * Names the guard in events and in the store. Guards with one name share one budget. Default: the
   * store tells guards apart by their window, and events call them `flood-1`, `flood-2`, …
   */
  name?: string;
}

const DEFAULT_WINDOW_MS = 60_000;
/** More unnamed guards of one window than this are being made for each request. */
const MAX_UNNAMED = 200;

function amount<Value>(fixed: z.ZodType<Value>, expected: string) {
  const worked = callback<(call: FloodCall) => Awaitable<Value>>();
  return z.union([fixed, worked], `expected ${expected}, or a function that returns one`);
}

const wholeNumber = amount(z.int().nonnegative(), 'a whole number');

const schema = z.strictObject({
  registry: registryOption,
  windowMs: positiveInteger.optional(),
  resets: z.enum(['day', 'month']).optional(),
  per: z.enum(['agent', 'principal']).default('agent'),
  cost: wholeNumber.optional(),
  blockAfter: amount(positiveInteger, 'a positive integer').default(120),
  softCapAfter: wholeNumber.optional(),
  principalLimit: amount(
    positiveInteger.or(z.literal(false)),
    'a positive integer or false',
  ).optional(),
  repeatLimit: positiveInteger.optional(),
  header: headerName.optional(),
  key: callback<FloodGuardOptions['key']>().optional(),
  skip: callback<FloodGuardOptions['skip']>().optional(),
  onBlocked: callback<FloodGuardOptions['onBlocked']>().optional(),
  dryRun: z.boolean().default(false),
  name: z
    .string()
    .regex(/^[ -~]{1,64}$/, 'expected 1 to 64 printable ASCII characters')
    .optional(),
});

/** Options that would each undo the other. */
const EXCLUSIVE = [
  ['header', 'key'],
  ['windowMs', 'resets'],
] as const;
const PER_AGENT_ONLY = ['principalLimit', 'header', 'key'] as const;

export type FloodSettings = ReturnType<typeof parseFloodOptions>;

export function parseFloodOptions(options: FloodGuardOptions | undefined) {
  const parsed = parseOptions('floodGuard', schema, options);
  refuseConflicts(parsed);
  const { registry: core, header, resets, windowMs = DEFAULT_WINDOW_MS, ...given } = parsed;
  const window = resets ?? windowMs;
  const names = given.name
    ? { id: `=${given.name}`, name: given.name }
    : unnamed(core, given.per === 'agent' ? `${window}` : `${window} each`);
  const key: FloodGuardOptions['key'] = header ? (req) => req.get(header) : given.key;
  core.store.upgrade?.noteGuard({ ...names, named: given.name !== undefined });
  return { ...given, ...names, core, window, key };
}

function refuseConflicts(given: z.output<typeof schema>): void {
  const { softCapAfter, blockAfter } = given;
  if (
    typeof softCapAfter === 'number' &&
    typeof blockAfter === 'number' &&
    softCapAfter > blockAfter
  ) {
    throw optionError('floodGuard', `"softCapAfter" must be at most "blockAfter" (${blockAfter})`);
  }
  for (const [one, other] of EXCLUSIVE) {
    if (given[one] && given[other])
      throw optionError('floodGuard', `give "${one}" or "${other}", not both`);
  }
  const misplaced = given.per === 'principal' && PER_AGENT_ONLY.find((name) => given[name]);
  if (misplaced) {
    throw optionError(
      'floodGuard',
      `per: 'principal' has one level, "blockAfter". Drop "${misplaced}"`,
    );
  }
}

/** Never named by its limits, since editing a limit must not reset what has been spent. */
function unnamed(core: Core, window: string): { id: string; name: string } {
  const place = core.nextSerial(`flood ${window}`);
  if (place > MAX_UNNAMED) {
    core.warnings.warn(
      'flood_guard_unnamed',
      'Each floodGuard() with no name has its own budget, so one that is made for each request ' +
        'limits nothing. Make it once, or give it a name.',
    );
  }
  return { id: `${window}#${place}`, name: `flood-${core.nextSerial('flood')}` };
}
