const PRINCIPAL_PREFIX = 'principal:';

/** The name under which a verified user's data and budget are stored. */
export function principalOwner(principal: string): string {
  return PRINCIPAL_PREFIX + principal;
}

/** Any other owner can be invented afresh for each request. */
export function isPrincipalOwner(owner: string): boolean {
  return owner.startsWith(PRINCIPAL_PREFIX);
}

/** Whether a caller of one tenant reaches what was stored under another. No tenant means any. */
export function reaches(tenant: string | undefined, storedUnder: string | undefined): boolean {
  return tenant === undefined || storedUnder === undefined || tenant === storedUnder;
}
