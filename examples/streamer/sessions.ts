import type { Logger } from 'pino';
import { eventStream, type Registry, turnGuard } from 'sessionward';
import { type Directory, RENEW_MS } from './directory.js';
import { Refusal } from './refusal.js';
import { Session } from './session.js';
import { settings } from './settings.js';

/** How long a deleted session's viewers have to read its last event. */
const LAST_EVENT_MS = 3000;

/** At shutdown the operator's registry drains first, while running turns still need the other. */
export interface Registries {
  operator: Registry;
  agents: Registry;
}

interface SessionsOptions {
  registries: Registries;
  directory: Directory;
  logger: Logger;
  workspace: string;
}

/** The sessions whose agents are children of this instance. */
export class Sessions {
  readonly turns;
  /** Each session whose child may still run, with the promise of its clean-up. */
  readonly #live = new Map<string, { session: Session; cleanedUp: Promise<void> }>();
  closing = false;

  constructor(private readonly options: SessionsOptions) {
    const { operator, agents } = options.registries;
    this.turns = turnGuard({ registry: operator });
    for (const registry of [operator, agents]) {
      registry.on('decision', (decision) => {
        if (decision.session) this.find(decision.session)?.events.send('decision', decision);
      });
    }
    setInterval(() => this.#live.forEach(({ session }) => this.#save(session)), RENEW_MS).unref();
  }

  /** Any instance can serve any session's events. */
  readonly eventsOf = (id: string) =>
    eventStream({ registry: this.options.registries.agents, id: `session:${id}` });

  async create(): Promise<Session> {
    const { directory, workspace } = this.options;
    const elsewhere = (await directory.list()).filter(
      ({ instance, summary }) => instance !== directory.instance && summary.state !== 'ended',
    );
    if (this.closing) throw new Refusal(503, 'shutting_down', 'The server is shutting down.');
    const here = [...this.#live.values()].filter(
      ({ session }) => session.summary.state !== 'ended',
    );
    if (elsewhere.length + here.length >= settings.MAX_SESSIONS) {
      const detail = `The limit of ${settings.MAX_SESSIONS} (MAX_SESSIONS) is reached. Delete a session first.`;
      throw new Refusal(503, 'too_many_sessions', detail);
    }
    const { turns, eventsOf } = this;
    const onChange = () => this.#save(session);
    const session = new Session({ url: directory.url, workspace, turns, eventsOf, onChange });
    this.#live.set(session.id, { session, cleanedUp: this.#cleanUpAfter(session) });
    // The next request may reach another instance. If this fails, the renewal repeats it.
    await directory.save(session.summary).catch(() => {});
    return session;
  }

  find(id: string): Session | undefined {
    return this.#live.get(id)?.session;
  }

  async delete(id: string): Promise<void> {
    const live = this.#live.get(id);
    live?.session.end('deleted');
    await live?.cleanedUp;
    await this.options.directory.remove(id);
    setTimeout(() => void this.#deleteTranscript(id), LAST_EVENT_MS).unref();
  }

  async close(): Promise<void> {
    this.closing = true;
    const live = [...this.#live.values()];
    for (const { session } of live) session.end('shutdown');
    await Promise.all(live.map(({ cleanedUp }) => cleanedUp));
  }

  /** An outage is logged by the client, and the next renewal makes up for it. */
  #save(session: Session): void {
    if (this.find(session.id)) this.options.directory.save(session.summary).catch(() => {});
  }

  async #deleteTranscript(id: string): Promise<void> {
    await this.eventsOf(id)
      .delete()
      .catch((err: unknown) => this.options.logger.warn({ err }, 'a transcript is left to expire'));
  }

  async #cleanUpAfter(session: Session): Promise<void> {
    const { registries, directory, logger } = this.options;
    const ending = await session.closed;
    logger.info({ session: session.id, ...ending }, 'session ended');
    // The operator's keys are left to expire, so that a late retry still gets its first answer.
    await Promise.all([
      directory.save(session.summary).then(() => directory.trim()),
      registries.agents.endSession({ principal: session.principal, session: session.id }),
    ]).catch((error: unknown) => logger.warn({ err: error }, 'session state is left to expire'));
    this.#live.delete(session.id);
    session.events.end(ending);
  }
}
