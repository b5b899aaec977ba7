import { z } from 'zod';
import { MAX_PATH_LENGTH } from '../paths.js';
import { Refusal } from '../refusal.js';
import type { ToolEvent } from './dialect.js';

const MAX_NAME_LENGTH = 512;

export const idField = z.union([z.string(), z.number()], 'expected text').nullish();
export const nameField = z.string().trim().min(1).max(MAX_NAME_LENGTH);
export const cwdField = z.string().max(MAX_PATH_LENGTH).nullish();
/** A free-form tool's input is text. */
export const inputField = z
  .custom<string | Record<string, unknown>>(
    (value) => typeof value === 'string' || isObject(value),
    'expected an object',
  )
  .nullish();

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function inputOf(input: z.output<typeof inputField>): ToolEvent['input'] {
  return typeof input === 'string' ? { command: input } : (input ?? {});
}

export function parsePayload<T>(schema: z.ZodType<T>, payload: unknown): T {
  const result = schema.safeParse(payload);
  if (result.success) return result.data;
  const { path, message } = result.error.issues[0]!;
  const field = path.length > 0 ? `The event's "${z.core.toDotPath(path)}"` : 'The event';
  throw new Refusal('malformed_event', `${field} is malformed (${message}).`);
}
