import type { NextFunction, Request, RequestHandler, Response } from 'express';
import { useDictionaryMode } from '../http/dictionary-mode.js';
import { type JsonBody, jsonBodyReader } from '../http/json-body.js';
import type { Refusal as Refused } from '../refusal.js';
import { idOf } from '../registry/identity.js';
import { type AuthInfo, reportRefusal, type Visit } from './access/visit.js';
import { Endpoint } from './endpoint.js';
import { type McpNotifier, notifier } from './notify.js';
import { type McpSessionRouterOptions, parseMcpOptions } from './options.js';
import { allowBrowser, answerPreflight, SESSION_METHODS } from './protocol/cors.js';
import { isRequest } from './protocol/messages.js';
import { parsePost, type Post } from './protocol/parse.js';
import {
  methodNotAllowed,
  NOT_ACCEPTABLE,
  ORIGIN_NOT_ALLOWED,
  Refusal,
  SERVER_FAILED,
  unreadableBody,
} from './protocol/refusals.js';
import { acceptsJson, acceptsStream } from './protocol/reply.js';
import { isStateless } from './protocol/versions.js';

export interface McpSessionRouter extends RequestHandler {
  /** How many sessions hold a server in this process, those still being built included. */
  liveSessionCount(this: void): number;
  hasLiveSession(this: void, sessionId: string): boolean;
  /** Whether the session is paired, in this process. */
  hasBoundToken(this: void, sessionId: string): boolean;
  /** How many sessions are only a record, from which they can be rebuilt. */
  retainedTombstoneCount(this: void): Promise<number>;
  /**
   * Tells clients that a list or a resource has changed.
   *
   * @example
   * await router.notify.resourceUpdated('notes://today');
   */
  readonly notify: McpNotifier;
}

/**
 * Serves MCP over Streamable HTTP, to clients of both protocol eras, in bounded memory. A session
 * whose server was dropped is rebuilt when its client comes back.
 *
 * @example
 * app.use('/mcp', mcpSessionRouter({ server: () => buildMcpServer() }));
 */
export function mcpSessionRouter(options: McpSessionRouterOptions): McpSessionRouter {
  const settings = parseMcpOptions(options);
  const { core } = settings;
  const endpoint = new Endpoint(settings);
  const { table } = endpoint;
  const readBody = jsonBodyReader(settings.maxBodyBytes);

  core.attach({
    verifiesTokens: settings.verifyToken !== undefined,
    endSession: ({ owner, session }) => endpoint.endSession(owner, session),
    report: (snapshot) => endpoint.report(snapshot),
    reset: () => endpoint.reset(),
    close: () => endpoint.close(),
  });

  function refuse(visit: Visit, refusal: Refusal, post?: Post): void {
    const { res } = visit;
    reportRefusal(settings, visit, refusal.code);
    const only = post?.batch === false ? post.messages[0] : undefined;
    if (res.headersSent) res.end();
    else refusal.send(res, only && isRequest(only) ? only.id : null);
  }

  function serve(visit: Visit, post?: Post): void {
    endpoint.serve(visit, post).then(
      (refusal) => refusal && refuse(visit, refusal, post),
      (error: unknown) => {
        core.warnings.fault('server_failed', 'An MCP request failed', error, visit.req);
        refuse(visit, SERVER_FAILED, post);
      },
    );
  }

  function serveBody(visit: Visit, body: JsonBody | Refused): void {
    const post =
      'value' in body
        ? parsePost(body.value)
        : unreadableBody(body.code === 'body_too_large' ? 'too-large' : 'malformed', body.detail);
    if (post instanceof Refusal) refuse(visit, post);
    else serve(visit, post);
  }

  function mcpSessionRouterMiddleware(req: Request, res: Response, next: NextFunction): void {
    useDictionaryMode(req, res);
    const mount = mountOf(req, next);
    if (mount === undefined) return next();
    const caller = core.callers.callerOf(req, settings.verifyToken && 'pending');
    const { auth: authInfo } = req as { auth?: AuthInfo };
    const visit: Visit = { req, res, mount, caller, authInfo, mustPair: false };
    if (!settings.allowsOrigin(req)) return refuse(visit, ORIGIN_NOT_ALLOWED);
    allowBrowser(req, res);

    switch (req.method) {
      case 'POST':
        if (!acceptsJson(req) && !acceptsStream(req)) return refuse(visit, NOT_ACCEPTABLE);
        return void readBody(req, res, '').then((body) => serveBody(visit, body));
      case 'GET':
      case 'DELETE':
        return isStateless(req) ? refuse(visit, methodNotAllowed('POST')) : serve(visit);
      case 'OPTIONS':
        return answerPreflight(req, res);
      default:
        return refuse(visit, methodNotAllowed(SESSION_METHODS));
    }
  }

  function swept(): typeof table {
    endpoint.sweepIfDue();
    return table;
  }

  return Object.assign(mcpSessionRouterMiddleware, {
    liveSessionCount: () => swept().slots.size,
    hasLiveSession: (id: string) => swept().held.get(id)?.server !== undefined,
    hasBoundToken: (id: string) => swept().held.get(id)?.bond !== undefined,
    retainedTombstoneCount: async () =>
      Math.max(0, (await swept().records.usage()).entries - table.slots.size),
    notify: notifier((change) => endpoint.announce(change)),
  });
}

/** The path that is being served, or undefined for one below the mount path. */
function mountOf(req: Request, next: NextFunction): string | undefined {
  const { baseUrl, path } = req;
  if (path === '/') return idOf(baseUrl) ?? '/';
  // A route has matched the whole path, and hands its handlers a `next` of its own.
  const isRoute = req.route !== undefined && next !== req.next;
  return isRoute ? idOf(baseUrl + path.replace(/\/$/, '')) : undefined;
}
