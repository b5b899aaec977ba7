const PRINCIPAL_PREFIX = 'principal:';

/** The name under which a verified user's data and budget are stored. */
export function principalOwner(principal: string): string {
  return PRINCIPAL_PREFIX + principal;
}

/** Any other owner or holder can be invented afresh for each request. */
export function isPrincipalOwner(owner: string): boolean {
  return owner.startsWith(PRINCIPAL_PREFIX);
}
