import type { Message, Outcome, Params, RequestId } from './messages.js';
import { invalidMessage, Refusal } from './refusals.js';

const MAX_BATCH = 100;
const MAX_ID_LENGTH = 256;
const RELATED_TASK = 'io.modelcontextprotocol/related-task';
/** Some clients' serialisers write null for these where the specification wants them left out. */
const OPTIONAL_PARAMS = ['_meta', 'arguments', 'cursor', 'task'];

export interface Post {
  messages: Message[];
  batch: boolean;
}

/**
 * Checks a POST body at least as strictly as the SDKs do. They drop a message that they cannot
 * classify without a word, which would leave its POST waiting for ever.
 */
export function parsePost(body: unknown): Post | Refusal {
  const batch = Array.isArray(body);
  const values: unknown[] = batch ? body : [body];
  if (values.length === 0 || values.length > MAX_BATCH) {
    return invalidMessage(`a batch holds from 1 to ${MAX_BATCH} messages`);
  }
  const messages: Message[] = [];
  for (const value of values) {
    const message = parseMessage(value);
    if (message instanceof Refusal) return message;
    messages.push(message);
  }
  return { messages, batch };
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function parseMessage(value: unknown): Message | Refusal {
  if (!isObject(value) || value.jsonrpc !== '2.0') {
    return invalidMessage('expected an object with "jsonrpc": "2.0"');
  }
  const { id, method } = value;
  if (id !== undefined && !isId(id)) {
    return invalidMessage(`"id" must be an integer, or at most ${MAX_ID_LENGTH} characters`);
  }
  if (typeof method !== 'string') {
    const outcome = outcomeOf(value);
    if (outcome && id !== undefined) return { jsonrpc: '2.0', id, ...outcome };
    return invalidMessage('expected a "method", or an "id" with a "result" or an "error"');
  }
  const params = parseParams(value.params);
  if (params instanceof Refusal) return params;
  const message = { jsonrpc: '2.0', method, params } as const;
  return id === undefined ? message : { ...message, id };
}

function parseParams(params: unknown): Params | undefined | Refusal {
  if (params === undefined || params === null) return undefined;
  if (!isObject(params)) return invalidMessage('"params" must be an object');
  for (const name of OPTIONAL_PARAMS) if (params[name] === null) delete params[name];
  const meta = params._meta;
  if (meta === undefined) return params;
  if (!isObject(meta)) return invalidMessage('"_meta" must be an object');

  if (meta.progressToken === null) delete meta.progressToken;
  if (meta.progressToken !== undefined && !isId(meta.progressToken)) {
    return invalidMessage('"progressToken" must be an integer or a short string');
  }
  const task = meta[RELATED_TASK];
  if (task !== undefined && !(isObject(task) && typeof task.taskId === 'string')) {
    return invalidMessage(`"${RELATED_TASK}" must have a "taskId"`);
  }
  return params;
}

function outcomeOf({ result, error }: Record<string, unknown>): Outcome | undefined {
  if (isObject(result)) return { result };
  if (!isObject(error)) return undefined;
  const { code, message, data } = error;
  const valid = Number.isSafeInteger(code) && typeof message === 'string';
  return valid ? { error: { code: code as number, message, data } } : undefined;
}

function isId(value: unknown): value is RequestId {
  return typeof value === 'string' ? value.length <= MAX_ID_LENGTH : Number.isSafeInteger(value);
}
