import type { Request } from 'express';
import { type JsonBody, LIGHT } from '../http/json-body.js';
import type { Refusal } from '../refusal.js';
import { headerBytesOf, type RunningWork } from '../registry/running-work.js';
import { isRequest, type Message } from './protocol.js';
import { unavailable } from './refusals.js';
import { isStateless } from './visit.js';

/** What a slow call takes on the heap beside its request, as measured with 16 tools. */
const BYTES_PER_CALL = { session: 20 * 1024, stateless: 48 * 1024 };

const TOO_MUCH_RUNNING = unavailable(
  'request_limit_reached',
  'Too many calls, or too many large ones, are running. The server can raise maxRunningBytes.',
);

/** Takes room for the messages of one POST, and returns the function that gives it back. */
export function takeRoom(
  req: Request,
  messages: Message[],
  { weight, room }: JsonBody,
  { running, owner }: { running: RunningWork; owner: string },
): (() => void) | Refusal | undefined {
  const stateless = messages.some((message) => isStateless(req, message));
  // In a session, a notification or an answer needs no server, and running work may wait for it.
  const calls = stateless ? messages : messages.filter(isRequest);
  if (calls.length === 0) return undefined;
  const perCall = BYTES_PER_CALL[stateless ? 'stateless' : 'session'];
  const bytes = calls.length * perCall + headerBytesOf(req) + weight;
  const kind = weight > LIGHT ? 'heavy call' : calls.every(cancelsTask) ? 'cancel' : 'call';
  // A call may outlast its response, and counts its body for as long as it runs.
  room.release();
  return running.take(kind, owner, bytes) ?? TOO_MUCH_RUNNING;
}

function cancelsTask(message: Message): boolean {
  return isRequest(message) && message.method === 'tasks/cancel';
}
