import { randomUUID } from 'node:crypto';
import { Refusal } from './refusal.js';
import { settings } from './settings.js';

const MAX_PENDING = 16;
const MAX_COMMAND_LENGTH = 16_000;

export const NOT_WAITING = new Refusal(404, 'approval_not_found', 'That request is not waiting.');

type Outcome = 'approved' | 'denied' | 'expired' | 'withdrawn';

interface Approval {
  id: string;
  command: string;
  expiresAt: number;
}

/** One session's commands that wait for a person. */
export class Approvals {
  readonly #pending = new Map<string, { approval: Approval; settle(outcome: Outcome): void }>();

  constructor(private readonly announce: (event: string, data: object) => void) {}

  ask(command: string, signal: AbortSignal): Promise<Outcome | 'too long' | 'too many'> {
    // Never shortened: the person must see all that they approve.
    if (command.length > MAX_COMMAND_LENGTH) return Promise.resolve('too long');
    if (this.#pending.size >= MAX_PENDING) return Promise.resolve('too many');

    return new Promise((resolve) => {
      const approval = { id: randomUUID(), command, expiresAt: Date.now() + settings.APPROVAL_MS };
      const settle = (outcome: Outcome) => {
        if (!this.#pending.delete(approval.id)) return;
        clearTimeout(timer);
        this.announce('settled', { id: approval.id, outcome });
        resolve(outcome);
      };
      const timer = setTimeout(settle, settings.APPROVAL_MS, 'expired');
      signal.addEventListener('abort', () => settle('withdrawn'));
      this.#pending.set(approval.id, { approval, settle });
      this.announce('approval', approval);
    });
  }

  answer(id: string, approve: boolean): void {
    const pending = this.#pending.get(id);
    if (!pending) throw NOT_WAITING;
    pending.settle(approve ? 'approved' : 'denied');
  }

  list(): Approval[] {
    return [...this.#pending.values()].map(({ approval }) => approval);
  }

  withdrawAll(): void {
    for (const pending of this.#pending.values()) pending.settle('withdrawn');
  }
}
