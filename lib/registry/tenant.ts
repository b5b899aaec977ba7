import { isIP } from 'node:net';
import type { Request } from 'express';
import { cookiesOf } from './credentials.js';
import { authOf, type Claims, digestOf, idOf } from './identity.js';
import { memoized } from './memoized.js';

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

const namesATenant = memoized((name) => NAMES_A_TENANT.test(name));
const digest = memoized(digestOf);
/** Ports, addresses and localhost differ between the instances of one app, so they give no name. */
const hostNameOf = memoized((host) => {
  const name = /^\s*([^\s,:]*)/.exec(host)![1]!.toLowerCase().replace(/\.$/, '');
  return name === 'localhost' || name.startsWith('[') || isIP(name) ? '' : name;
});

/**
 * A hash of all that might name the request's tenant, or undefined if nothing does. A part too many
 * can only make a retry run again, while a part too few hands out another tenant's answer.
 */
export function guessTenant(req: Request, token: Claims | undefined): string | undefined {
  const { headers } = req;
  const clues: string[] = [];
  const host = hostNameOf(req.hostname ?? String(headers[':authority'] ?? ''));
  if (host) clues.push(`host ${host}`);
  // Without `trust proxy` it is a claim, which may add to the host's name but not stand for it.
  const forwarded = headers['x-forwarded-host'] && hostNameOf(String(headers['x-forwarded-host']));
  if (forwarded && forwarded !== host) clues.push(`forwarded ${forwarded}`);

  for (const name in headers) {
    if (namesATenant(name)) clues.push(`header ${JSON.stringify([name, headers[name]])}`);
  }
  for (const { name, pair } of cookiesOf(req)) {
    if (namesATenant(name)) clues.push(`cookie ${JSON.stringify(pair)}`);
  }
  for (const claims of loginsOf(req, token)) {
    if (claims && typeof claims === 'object') addFields(clues, claims);
  }
  if (clues.length < 2) return clues[0] && digest(clues[0]);
  // A log-in library may or may not have copied a claim to a second place yet.
  return digest([...new Set(clues)].sort().join('\n'));
}

/** The places where log-in code keeps what it knows. */
function loginsOf(req: Request, token: Claims | undefined): (Claims | undefined)[] {
  const { user, session, oidc, tenant, tenantId, orgId, organizationId, workspaceId } =
    req as unknown as Claims;
  const auth = authOf(req);
  const locals = req.res?.locals as Claims | undefined;
  const hasOwn = tenant ?? tenantId ?? orgId ?? organizationId ?? workspaceId;
  return [
    hasOwn && { tenant, tenantId, orgId, organizationId, workspaceId },
    user,
    user?.app_metadata,
    auth,
    auth?.payload,
    auth?.extra,
    token,
    token?.extra,
    oidc?.user,
    session,
    session?.user,
    locals,
    locals?.user,
    locals?.session?.user,
    locals?.session?.session,
  ];
}

function addFields(clues: string[], claims: Claims): void {
  for (const name in claims) if (namesATenant(name)) addField(clues, name, claims[name]);
  const prototype: unknown = Object.getPrototypeOf(claims);
  if (prototype === null || prototype === Object.prototype) return;
  for (const name of COLUMNS) addField(clues, name, claims[name]);
}

function addField(clues: string[], name: string, value: Claims | undefined): void {
  if (value === undefined || value === null) return;
  // A whole record stands as its id, since its other fields change.
  const id = idOf(value.id ?? value._id ?? value.slug ?? value.name) ?? idOf(value);
  if (id !== undefined) clues.push(`field ${JSON.stringify([name, id])}`);
}
