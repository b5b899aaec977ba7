export const PRINCIPAL_PREFIX = 'principal:';

/** The name under which a verified user's data and budget are stored. */
export function principalOwner(principal: string): string {
  return PRINCIPAL_PREFIX + principal;
}

/** Any other owner can be invented afresh for each request. */
export function isPrincipalOwner(owner: string): boolean {
  return owner.startsWith(PRINCIPAL_PREFIX);
}

/** One key for a name within an owner or a session, which no other pair of the two can spell. */
export function keyWithin(outer: string, name: string): string {
  return `${outer.length}:${outer}${name}`;
}

/** Whether a caller reaches what was stored. True unless both have a tenant, and the two differ. */
export function reaches(tenant: string | undefined, storedUnder: string | undefined): boolean {
  return tenant === undefined || storedUnder === undefined || tenant === storedUnder;
}

/** Whose something is. */
interface Holder {
  owner: string;
  session?: string | undefined;
  tenant?: string | undefined;
}

/** Whether dropping a session, or with none all that an owner has, reaches what is held. */
export function isDropped(held: Holder, { owner, session, tenant }: Holder): boolean {
  const inSession = session === undefined || held.session === session;
  return held.owner === owner && inSession && reaches(tenant, held.tenant);
}
