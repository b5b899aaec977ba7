import type { NextFunction, Request, Response } from 'express';
import { z } from 'zod';
import type { Awaitable } from '../awaitable.js';
import { callback, headerName, optionError, parseOptions, positiveInteger } from '../options.js';
import type { Core } from '../registry/core.js';
import type { Id } from '../registry/identity.js';
import { type Registry, registryOption } from '../registry/registry.js';

export interface FloodGuardOptions {
  /** Default: `defaultRegistry`. */
  registry?: Registry;
  /** A window starts at an agent's first call and lasts this long. Default: 60 s. */
  windowMs?: number;
  /** Calls that one agent may make in a window. Default: 120. */
  blockAfter?: number;
  /** Calls after this many have `req.flood.softCapped`. Default: half of `blockAfter`. */
  softCapAfter?: number;
  /**
   * Calls in a window over all the agents of one principal, or of one address where there is no
   * principal. False removes the ceiling. Default: 10 × `blockAfter`.
   */
  principalLimit?: number | false;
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

/** More unnamed guards of one window than this are being made for each request. */
const MAX_UNNAMED = 200;

const schema = z.strictObject({
  registry: registryOption,
  windowMs: positiveInteger.default(60_000),
  blockAfter: positiveInteger.default(120),
  softCapAfter: z.int().nonnegative().optional(),
  principalLimit: z
    .union([positiveInteger, z.literal(false)], 'expected a positive integer, or false')
    .optional(),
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

export type FloodSettings = ReturnType<typeof parseFloodOptions>;

export function parseFloodOptions(options: FloodGuardOptions | undefined) {
  const { registry: core, header, ...given } = parseOptions('floodGuard', schema, options);
  const {
    blockAfter,
    softCapAfter = Math.floor(blockAfter / 2),
    principalLimit = 10 * blockAfter,
  } = given;
  if (softCapAfter > blockAfter) {
    throw optionError('floodGuard', `"softCapAfter" must be at most "blockAfter" (${blockAfter})`);
  }
  if (header && given.key) throw optionError('floodGuard', 'give "header" or "key", not both');

  const { id, name } = given.name
    ? { id: `=${given.name}`, name: given.name }
    : unnamed(core, given.windowMs);
  const key: FloodGuardOptions['key'] = header ? (req) => req.get(header) : given.key;
  return { ...given, core, id, name, softCapAfter, principalLimit, key };
}

/** Never named by its limits, since editing a limit must not reset what has been spent. */
function unnamed(core: Core, windowMs: number): { id: string; name: string } {
  const place = core.nextSerial(`flood ${windowMs}`);
  if (place > MAX_UNNAMED) {
    core.warnings.warn(
      'flood_guard_unnamed',
      'Each floodGuard() with no name has its own budget, so one that is made for each request ' +
        'limits nothing. Make it once, or give it a name.',
    );
  }
  return { id: `${windowMs}#${place}`, name: `flood-${core.nextSerial('flood')}` };
}
