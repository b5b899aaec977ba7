import type { Logger } from 'pino';
import type { Registry } from 'sessionward';
import { OPERATOR } from './auth.js';
import { Refusal } from './refusal.js';
import { Session } from './session.js';
import { settings } from './settings.js';

/** Ended sessions stay listed, so that a crash can still be read after a reload. */
const MAX_ENDED = 20;

interface SessionsOptions {
  registry: Registry;
  logger: Logger;
  url: string;
  workspace: string;
}

/** This instance's sessions, oldest first. */
export class Sessions {
  readonly #sessions = new Map<string, Session>();
  /** Each session whose child may still run, with the promise of its clean-up. */
  readonly #live = new Map<Session, Promise<void>>();
  #closing = false;

  constructor(private readonly options: SessionsOptions) {
    options.registry.on('decision', (decision) => {
      if (decision.session) this.find(decision.session)?.events.send('decision', decision);
    });
  }

  create(): Session {
    if (this.#closing) throw new Refusal(503, 'shutting_down', 'The server is shutting down.');
    if (this.#live.size >= settings.MAX_SESSIONS) {
      const detail = `${this.#live.size} agents are running (MAX_SESSIONS). Delete a session.`;
      throw new Refusal(503, 'too_many_sessions', detail);
    }
    const session = new Session(this.options.url, this.options.workspace);
    this.#sessions.set(session.id, session);
    this.#live.set(session, this.#cleanUpAfter(session));
    return session;
  }

  find(id: string): Session | undefined {
    return this.#sessions.get(id);
  }

  get(id: string): Session {
    const session = this.find(id);
    if (!session) throw new Refusal(404, 'session_not_found', 'There is no such session.');
    return session;
  }

  list(): Session[] {
    return [...this.#sessions.values()];
  }

  async delete(id: string): Promise<void> {
    const session = this.get(id);
    session.end('deleted');
    await this.#live.get(session);
    this.#sessions.delete(id);
  }

  async close(): Promise<void> {
    this.#closing = true;
    for (const session of this.#live.keys()) session.end('shutdown');
    await Promise.all(this.#live.values());
  }

  async #cleanUpAfter(session: Session): Promise<void> {
    const { registry, logger } = this.options;
    logger.info({ session: session.id, ...(await session.closed) }, 'session ended');
    await Promise.all([
      registry.endSession({ principal: OPERATOR, session: session.id }),
      registry.endSession({ principal: session.principal, session: session.id }),
    ]).catch((error: unknown) => logger.warn({ err: error }, 'session state is left to expire'));
    this.#live.delete(session);

    const ended = this.list().filter((each) => !this.#live.has(each));
    for (const { id } of ended.slice(0, -MAX_ENDED)) this.#sessions.delete(id);
  }
}
