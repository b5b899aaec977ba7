import type { Pairing } from '../pairing/pairing.js';
import {
  type Answer,
  isList,
  jsonOf,
  responseJson,
  resultJson,
  type RpcRequest,
} from '../protocol.js';
import type { Visit } from '../visit.js';
import { Lists } from './lists.js';
import type { SessionServer } from './session-server.js';
import type { Session } from './session.js';

/** Where the router comes between a session's client and its server: for pairing, and the cache. */
export class Answers {
  readonly lists: Lists;

  constructor(readonly pairing: Pairing) {
    this.lists = new Lists(pairing);
  }

  /** The JSON of a response that needs no server. */
  async own(session: Session, visit: Visit, request: RpcRequest): Promise<string | undefined> {
    const own = await this.pairing.answer(session, visit, request);
    if (own) return responseJson(request.id, own);
    const cached = this.cached(session, visit, request);
    if (cached === undefined) return undefined;
    this.lists.note(session, request, cached);
    return resultJson(request.id, cached);
  }

  /** The JSON of a result that a server has given before. */
  cached({ servers }: Session, visit: Visit, request: RpcRequest): string | undefined {
    return servers.reuse?.answer(servers.current, visit, request);
  }

  /** The JSON of the response that the client gets for a server's answer. */
  passOn(session: Session, server: SessionServer, request: RpcRequest, given: Answer): string {
    const answer = this.pairing.amend(session, request, given);
    session.servers.reuse?.keep(server, request, answer);
    const list = isList(request.method) ? jsonOf(answer.result) : undefined;
    if (!list) return responseJson(request.id, answer);
    this.lists.note(session, request, list);
    return resultJson(request.id, list);
  }
}
