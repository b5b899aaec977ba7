import { isObject, type Message, RELATED_TASK } from '../protocol.js';

const MAX_TASKS = 256;
/** A task may have no lifetime, and may end with no word of it passing through the router. */
const MAX_LIFETIME_MS = 24 * 3_600_000;
const UNFINISHED = new Set<unknown>(['working', 'input_required']);

/** The tasks of one server, which go on after the call that began them has been answered. */
export class Tasks {
  /** When each is given up. A finished one stays, as 0, since its end can overtake its creation. */
  #until: Map<string, number> | undefined;

  constructor(private readonly now: () => number) {}

  get working(): boolean {
    if (!this.#until) return false;
    const now = this.now();
    return [...this.#until.values()].some((until) => until > now);
  }

  /** Reads a message from the server. True if it says that a task has finished. */
  note(message: Message): boolean {
    const task = taskIn(message);
    if (typeof task?.taskId !== 'string') return false;
    const { taskId, status, ttl } = task;
    const tasks = (this.#until ??= new Map<string, number>());
    const finished = !UNFINISHED.has(status);
    const lifetimeMs = Math.min(typeof ttl === 'number' ? ttl : Infinity, MAX_LIFETIME_MS);
    if (finished || !tasks.has(taskId)) tasks.set(taskId, finished ? 0 : this.now() + lifetimeMs);
    if (tasks.size > MAX_TASKS) {
      const [soonest] = [...tasks].reduce((one, other) => (other[1] < one[1] ? other : one));
      tasks.delete(soonest);
    }
    return finished;
  }
}

function taskIn(message: Message): Record<string, unknown> | undefined {
  if ('method' in message) {
    return message.method === 'notifications/tasks/status' ? message.params : undefined;
  }
  const { result } = message;
  if (!result || 'taskId' in result) return result;
  // The answer to `tasks/result` names its task with no status, and comes only after its end.
  const task = result.task ?? (isObject(result._meta) && result._meta[RELATED_TASK]);
  return isObject(task) ? task : undefined;
}
