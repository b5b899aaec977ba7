import * as z from 'zod';

/** Node's timers fire at once when given more than this. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

export const positiveInteger = z.int().positive();
export const timerMs = positiveInteger.max(MAX_TIMER_MS);
export const headerName = z
  .string()
  .regex(/^[\w!#$%&'*+.^`|~-]+$/, 'expected an HTTP header name')
  .toLowerCase();

export function callback<T>(): z.ZodType<T> {
  return z.custom<T>((value) => typeof value === 'function', 'expected a function');
}

/** Parses a factory's options, or throws an error that names the factory, option and fix. */
export function parseOptions<Schema extends z.ZodObject>(
  factory: string,
  schema: Schema,
  options: unknown,
): z.output<Schema> {
  if (isRequest(options)) {
    throw optionError(factory, `mount ${factory}(), with the parentheses, not ${factory} itself`);
  }
  // Options are parsed once, so compiling a parser for them would only cost time.
  const result = schema.safeParse(options ?? {}, { jitless: true });
  if (result.success) return result.data;

  const problems = result.error.issues.map(({ code, path, message }) => {
    if (path.length > 0) return `option "${z.core.toDotPath(path)}": ${message}`;
    if (code !== 'unrecognized_keys') return message;
    return `${message}. The options are ${Object.keys(schema.shape).join(', ')}`;
  });
  throw optionError(factory, problems.join('; '));
}

export function optionError(factory: string, problem: string): TypeError {
  return Object.assign(new TypeError(`${factory}: ${problem}`), { code: 'invalid_options' });
}

function isRequest(options: unknown): boolean {
  return typeof options === 'object' && options !== null && 'rawHeaders' in options;
}
