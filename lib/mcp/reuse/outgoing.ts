import type { Refusal } from '../../refusal.js';
import { budgetOwnerOf } from '../../registry/caller.js';
import type { Quota } from '../../registry/quota.js';
import { unavailable } from '../refusals.js';
import type { SessionServer } from '../session/session-server.js';
import type { Visit } from '../visit.js';

const TOO_MANY = unavailable(
  'request_limit_reached',
  'Too many calls are still running under earlier credentials. Wait for one, or cancel it. ' +
    'The server can raise maxSessionsPerIdentity.',
);

/**
 * A reusable server is replaced as soon as a request comes with other credentials. These are the
 * servers of one session that take no new request, but have yet to finish what they were given.
 */
export class OutgoingServers {
  /** Each with the way to give back its place. */
  readonly #servers = new Map<SessionServer, () => void>();
  /** Requests that have been given a server, and have yet to call it. */
  readonly #claims = new Map<Visit, SessionServer>();

  constructor(private readonly quota: Quota) {}

  get all(): SessionServer[] {
    return [...this.#servers.keys()];
  }

  claim(visit: Visit, server: SessionServer): void {
    this.#claims.set(visit, server);
  }

  release(visit: Visit): void {
    this.#claims.delete(visit);
    this.closeIdle();
  }

  /** Takes over a server that the visit is replacing, and closes it as soon as it is idle. */
  add(server: SessionServer, { caller }: Visit): Refusal | undefined {
    const giveBack = this.quota.take(budgetOwnerOf(caller), this.#inUse(server) ? 1 : 0);
    if (!giveBack) return TOO_MANY;
    this.#servers.set(server, giveBack);
    return undefined;
  }

  /** True if it closed any. */
  closeIdle(): boolean {
    if (this.#servers.size === 0) return false;
    const idle = this.all.filter((server) => !this.#inUse(server));
    for (const server of idle) void this.#remove(server).close('replaced');
    return idle.length > 0;
  }

  /** Hands them all back, for the session to close. */
  removeAll(): SessionServer[] {
    return this.all.map((server) => this.#remove(server));
  }

  #remove(server: SessionServer): SessionServer {
    this.#servers.get(server)!();
    this.#servers.delete(server);
    return server;
  }

  #inUse(server: SessionServer): boolean {
    return server.working || [...this.#claims.values()].includes(server);
  }
}
