import { isIP } from 'node:net';
import type { Request } from 'express';
import { cookiesOf } from './credentials.js';
import { authOf, type Claims, digestOf, idOf } from './identity.js';

const WORDS = [
  'tenant',
  'org',
  'organization',
  'organisation',
  'account',
  'customer',
  'project',
  'workspace',
];
const ENDINGS =
  'id|uuid|guid|identifier|slug|handle|name|key|code|ref|number|(?:sub)?domain|context';
/** `X-Tenant`, `OpenAI-Project`, `org_id` and `activeOrganizationId`, but not `accountBalance`. */
const NAMES_A_TENANT = new RegExp(`(?:${WORDS.join('|')})[-_.]?(?:${ENDINGS})?$|^tid$`, 'i');
/** An ORM may hide a model's columns from `for…in`, so these are asked for by name. */
const COLUMNS = WORDS.flatMap((word) => [`${word}Id`, `${word}_id`]);

/**
 * A hash of all that might name the request's tenant, or undefined if nothing does. A part too many
 * can only make a retry run again, while a part too few hands out another tenant's answer.
 */
export function guessTenant(req: Request, tokenClaims: Claims | undefined): string | undefined {
  const clues: string[][] = [];
  const host = hostNameOf(req.hostname ?? req.headers[':authority']);
  if (host) clues.push(['host', host]);
  // Without `trust proxy` it is a claim, which may add to the host's name but not stand for it.
  const forwarded = hostNameOf(req.headers['x-forwarded-host']);
  if (forwarded && forwarded !== host) clues.push(['forwarded', forwarded]);

  for (const name in req.headers) {
    if (NAMES_A_TENANT.test(name)) clues.push(['header', name, String(req.headers[name])]);
  }
  for (const { name, pair } of cookiesOf(req)) {
    if (NAMES_A_TENANT.test(name)) clues.push(['cookie', pair]);
  }
  for (const [source, claims] of Object.entries(loginsOf(req, tokenClaims))) {
    if (claims && typeof claims === 'object') addFields(clues, source, claims);
  }
  if (clues.length === 0) return undefined;
  return digestOf([...new Set(clues.map((clue) => JSON.stringify(clue)))].sort().join());
}

/** Ports, addresses and localhost differ between the instances of one app. */
function hostNameOf(host: unknown): string | undefined {
  if (typeof host !== 'string') return undefined;
  const name = /^\s*([^\s,:]*)/.exec(host)![1]!.toLowerCase().replace(/\.$/, '');
  return name === 'localhost' || name.startsWith('[') || isIP(name) ? undefined : name;
}

/** The places where log-in code keeps what it knows. */
function loginsOf(req: Request, token: Claims | undefined): Record<string, Claims | undefined> {
  const own = req as unknown as Claims;
  const auth = authOf(req);
  const locals = req.res?.locals as Claims | undefined;
  const { tenant, tenantId, orgId, organizationId, workspaceId } = own;
  const hasOwn = tenant ?? tenantId ?? orgId ?? organizationId ?? workspaceId;
  return {
    req: hasOwn && { tenant, tenantId, orgId, organizationId, workspaceId },
    user: own.user ?? own.session?.user ?? locals?.user ?? locals?.session?.user ?? own.oidc?.user,
    metadata: own.user?.app_metadata,
    auth,
    payload: auth?.payload,
    extra: auth?.extra,
    token,
    tokenExtra: token?.extra,
    session: own.session ?? locals?.session?.session,
    locals,
  };
}

function addFields(clues: string[][], source: string, claims: Claims): void {
  const add = (name: string) => {
    const value = claims[name];
    if (value === undefined || value === null) return;
    // A whole record stands as its id, since its other fields change.
    const id = idOf(value.id ?? value._id ?? value.slug ?? value.name) ?? idOf(value);
    if (id !== undefined) clues.push([source, name, id]);
  };
  for (const name in claims) if (NAMES_A_TENANT.test(name)) add(name);
  const prototype: unknown = Object.getPrototypeOf(claims);
  if (prototype !== null && prototype !== Object.prototype) COLUMNS.forEach(add);
}
