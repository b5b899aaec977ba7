import { z } from 'zod';

const milliseconds = z.coerce.number().int().positive().max(86_400_000);

const schema = z.object({
  PORT: z.coerce.number().int().min(0).max(65_535).default(3000),
  TOKEN: z
    .string()
    .regex(/^[!-~]{16,}$/, 'expected 16 or more ASCII characters, with no spaces')
    .optional(),
  ORIGIN: z
    .url({ protocol: /^https?$/ })
    .transform((url) => new URL(url).origin)
    .optional(),
  AGENT: z.enum(['demo', 'claude']).default('demo'),
  WORKSPACE: z.string().optional(),
  MAX_SESSIONS: z.coerce.number().int().positive().default(8),
  IDLE_MS: milliseconds.default(15 * 60_000),
  APPROVAL_MS: milliseconds.default(60_000),
  DRAIN_MS: milliseconds.default(25_000),
  REDIS_URL: z.url({ protocol: /^rediss?$/ }).optional(),
  LOG_LEVEL: z.enum(['debug', 'info', 'warn', 'error', 'silent']).default('info'),
});

const given = Object.entries(process.env).filter(([, value]) => value !== '');
const parsed = schema.safeParse(Object.fromEntries(given));
if (!parsed.success) {
  console.error(z.prettifyError(parsed.error));
  process.exit(1);
}

export const settings = parsed.data;

/** What a child inherits. With `TOKEN` it could approve its own calls. */
export const childEnvironment = Object.fromEntries(
  given.filter(([name]) => !(name in schema.shape)),
);
