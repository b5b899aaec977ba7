import type { NextFunction, Request, Response } from 'express';
import * as z from 'zod';
import { sendJson } from '../../http/respond.js';
import { Refusal } from '../../refusal.js';
import { bearerCheck, type Grant, type VerifyToken } from '../../registry/bearer.js';
import type { Core } from '../../registry/core.js';
import { bearerChallenge, insufficientScope, WELL_KNOWN } from '../refusals.js';
import { scopesOf } from './claims.js';
import { Issuer, isSecure } from './issuer.js';

export interface McpOAuthOptions {
  /** The URL of the authorization server. Only a loopback one may use http. */
  issuer: string;
  /** The URL at which clients reach this router. A token must have it as its audience. */
  resource: string;
  /** The scopes that every token must have, and that a client asks for at first. Default: none. */
  scopes?: readonly string[];
}

/** A route gets no request for a path below its own, so there the metadata is asked for so. */
const METADATA_QUERY = '?oauth-protected-resource';

const url = z
  .url({ protocol: /^https?$/, error: 'expected a URL that starts with https://', abort: true })
  .regex(/^[^?#]*$/, 'expected a URL with no query and no fragment');

export const oauthOption = z
  .strictObject({
    issuer: url.refine(isSecure, 'expected https, unless the issuer is on loopback'),
    resource: url,
    // RFC 6749 §3.3.
    scopes: z
      .array(z.string().regex(/^[!#-[\]-~]+$/, 'expected one scope, with no space or quote'))
      .default([]),
  })
  .optional();

/** The router as an OAuth protected resource (RFC 9728): its metadata, and its bearer check. */
export class ResourceServer {
  readonly #check;
  readonly #scopes: string[];
  readonly #resource: URL;
  readonly #path: string;
  readonly #metadata: string;

  constructor(core: Core, { issuer, resource, scopes }: McpOAuthOptions, own?: VerifyToken) {
    const keys = new Issuer(issuer, resource, core.now);
    this.#check = bearerCheck(core, own ?? ((token) => keys.verify(token)), 'mcp');
    // That scope asks the issuer for a refresh token, and a resource has no business naming it.
    this.#scopes = scopes!.filter((scope) => scope !== 'offline_access');
    this.#resource = new URL(resource);
    this.#path = this.#resource.pathname.replace(/\/$/, '');
    this.#metadata = JSON.stringify({
      resource,
      authorization_servers: [issuer],
      scopes_supported: this.#scopes.length > 0 ? this.#scopes : undefined,
      bearer_methods_supported: ['header'],
    });
  }

  /** Each 401 and 403 tells the client where to log in, and which scopes to ask for. */
  async checkBearer(token: string | undefined, req: Request): Promise<Grant | Refusal> {
    const grant = await this.#check(token, req);
    const scopes = this.#scopes;
    const resourceMetadataUrl = this.#metadataUrl(req);
    if (grant instanceof Refusal) {
      if (grant.status >= 500) return grant;
      const error = grant.code === 'token_required' ? undefined : grant.code;
      const headers = bearerChallenge({ realm: 'mcp', error }, scopes, resourceMetadataUrl);
      return new Refusal(grant.code, grant.detail, { headers });
    }
    const held = scopesOf(grant.claims);
    const claims = { resource: this.#resource, ...grant.claims, scopes: held, resourceMetadataUrl };
    if (scopes.every((scope) => held.includes(scope))) {
      return { ...grant, claims: claims as unknown as Grant['claims'] };
    }
    return insufficientScope({ scopes }, claims);
  }

  /** Whether a request that reached the router is for its metadata. */
  isMetadataRequest({ url: below }: Request): boolean {
    return below.split('?', 1)[0] === WELL_KNOWN || below.endsWith(METADATA_QUERY);
  }

  /** At the app's root, the path that follows says which resource is meant (RFC 9728 §3.1). */
  serveAtRoot(req: Request, res: Response, next: NextFunction): void {
    const meant = req.originalUrl.split('?', 1)[0]!.split(WELL_KNOWN)[1]?.replace(/\/$/, '');
    if (!meant || this.#covers(meant)) this.serveMetadata(req, res, next);
    else next();
  }

  /** The metadata is public, so any page may read it. */
  serveMetadata({ method }: Request, res: Response, next: NextFunction): void {
    if (method !== 'GET' && method !== 'HEAD' && method !== 'OPTIONS') return next();
    res.setHeader('Access-Control-Allow-Origin', '*');
    if (method !== 'OPTIONS') return sendJson(res, 200, this.#metadata);
    res.setHeader('Access-Control-Allow-Headers', '*');
    res.status(204).end();
  }

  /** Never from the Host header. The router's own path serves only if `resource` leads to it. */
  #metadataUrl({ route, baseUrl, path }: Request): string {
    const mount = (baseUrl + path).replace(/\/$/, '');
    const base = this.#resource.origin + (this.#covers(mount) ? mount : this.#path);
    return base + (route ? METADATA_QUERY : WELL_KNOWN);
  }

  #covers(path: string): boolean {
    return `${path}/`.startsWith(`${this.#path}/`);
  }
}
