import { LRUCache } from 'lru-cache';
import { digestOf } from '../../registry/identity.js';
import { extraOf } from '../call-context.js';
import type { Pairing } from '../pairing/pairing.js';
import { isList, jsonOf, listChangedJson, type RpcRequest } from '../protocol.js';
import type { Visit } from '../visit.js';
import type { SessionFields } from './record.js';
import type { SessionServer } from './session-server.js';
import type { Session } from './session.js';

/** Starts the record's field for each list that the client holds. Its value is a digest. */
const LISTED = 'listed:';
const DIGEST_LENGTH = 16;
const MAX_KNOWN = 20_000;

/**
 * A session outlives a deploy, and its client keeps the lists that the old release gave it. So the
 * record says what the client was given, and a process that never gave that compares it to its own.
 */
export class Lists {
  /** The digests of the lists that this process has produced. */
  readonly #known = new LRUCache<string, true>({ max: MAX_KNOWN });
  readonly #checked = new WeakSet<SessionFields>();

  constructor(private readonly pairing: Pairing) {}

  /** Notes a list's first page, as the client is about to get it. */
  note(session: Session, { method, params }: RpcRequest, resultJson: string): void {
    if (!isList(method) || params?.cursor || session.access.kind === 'provisional') return;
    const digest = this.#learn(session, resultJson);
    const field = LISTED + method;
    if (session.record.fields[field] !== digest) void session.edit({ set: { [field]: digest } });
  }

  /** The methods of the lists that the client holds, and that may not be this process's. */
  inDoubt({ record: { fields }, access }: Session): string[] {
    if (this.#checked.has(fields) || access.kind === 'provisional') return [];
    const doubted = Object.keys(fields).filter(
      (name) => name.startsWith(LISTED) && !this.#known.get(fields[name] as string),
    );
    if (doubted.length === 0) this.#checked.add(fields);
    return doubted.map((name) => name.slice(LISTED.length));
  }

  /** Asks for each list that is in doubt, and tells the client of those that have changed. */
  async check(session: Session, server: SessionServer, visit: Visit): Promise<void> {
    const { record, streams } = session;
    if (server.access !== visit.access) return;
    const methods = this.inDoubt(session);
    this.#checked.add(record.fields);
    for (const method of methods) {
      const answer = await server.transport.ask(method, {}, extraOf(visit));
      const { result } = this.pairing.amend(session, { method }, answer);
      const held = record.fields[LISTED + method] as string | undefined;
      // The client may have asked for it again meanwhile.
      if (session.ended || held === undefined || this.#known.has(held)) continue;
      // Nothing is known of a list's later pages.
      if (this.#learn(session, jsonOf(result)) === held && !result?.nextCursor) continue;
      void session.edit({ remove: [LISTED + method] });
      void streams.get.send(listChangedJson(method.split('/', 1)[0]!));
    }
  }

  /** The owner is part of a digest, since one user's new list may be the same as another's old. */
  #learn({ record }: Session, json = ''): string {
    const { owner, fields } = record;
    // A first page says nothing of the rest, so it vouches for no other session's list.
    const who = json.includes('"nextCursor"') ? record.id : owner;
    const whose = JSON.stringify([who, fields.mount, fields.scope, fields.pairedAs]);
    const digest = digestOf(whose + json).slice(0, DIGEST_LENGTH);
    this.#known.set(digest, true);
    return digest;
  }
}
