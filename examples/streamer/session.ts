import { randomUUID } from 'node:crypto';
import { eventStream } from 'sessionward';
import { launchAgent } from './agents/launch.js';
import { Approvals } from './approvals.js';
import { newToken } from './auth.js';
import { type Child, startChild } from './child.js';
import { Refusal } from './refusal.js';
import { settings } from './settings.js';
import { interruptMessage, outputsOf, promptMessage } from './stream-json.js';

type EndReason = 'crashed' | 'idle' | 'deleted' | 'shutdown';

/** One child process, and the stream of all that it does. */
export class Session {
  readonly id = randomUUID();
  /** The child is a principal of its own, so it shares no state or budget with another child. */
  readonly principal = `agent:${this.id}`;
  readonly token = newToken();
  readonly events = eventStream();
  readonly approvals = new Approvals(this.events);
  /** Resolves when the child has gone and the stream has ended. */
  readonly closed: Promise<{ reason: EndReason; detail: string }>;
  state: 'idle' | 'running' | 'ended' = 'idle';

  readonly #createdAt = new Date();
  readonly #child: Child;
  readonly #idleTimer: NodeJS.Timeout;
  #title: string | undefined;
  #turns = 0;
  #reason: EndReason = 'crashed';

  constructor(serverUrl: string, workspace: string) {
    const launch = launchAgent(`${serverUrl}/api/sessions/${this.id}`, this.token, workspace);
    this.#child = startChild(launch, (line) => this.#hear(line));
    this.#idleTimer = setTimeout(() => this.end('idle'), settings.IDLE_MS);
    this.closed = this.#child.closed.then((how) => {
      this.#markEnded();
      const ending = { reason: this.#reason, detail: `The agent ${how}.` };
      this.events.end(ending);
      return ending;
    });
  }

  /** Starts a turn, and returns its number. */
  prompt(text: string): number {
    if (this.state === 'ended') throw new Refusal(410, 'session_ended', 'This session has ended.');
    if (this.state === 'running') {
      throw new Refusal(409, 'turn_running', 'A turn is running. Wait for it, or interrupt it.');
    }
    this.state = 'running';
    this.#title ??= text.slice(0, 80);
    this.#idleTimer.refresh();
    this.#child.write(promptMessage(text));
    this.events.send('prompt', { text });
    return ++this.#turns;
  }

  interrupt(): void {
    if (this.state !== 'running') return;
    this.#child.write(interruptMessage());
    this.events.send('interrupt', {});
    this.approvals.withdrawAll();
  }

  end(reason: EndReason): void {
    if (this.state === 'ended') return;
    this.#reason = reason;
    this.#markEnded();
    this.#child.stop();
  }

  /** All that the API shows of a session. Never its token. */
  toJSON() {
    const { id, state } = this;
    return { id, state, title: this.#title, turns: this.#turns, createdAt: this.#createdAt };
  }

  #hear(line: string): void {
    if (this.state !== 'ended') this.#idleTimer.refresh();
    for (const { event, ...data } of outputsOf(line)) {
      if (event === 'done' && this.state === 'running') this.state = 'idle';
      this.events.send(event, data);
    }
  }

  #markEnded(): void {
    this.state = 'ended';
    clearTimeout(this.#idleTimer);
    this.approvals.withdrawAll();
  }
}
