// Brings the type of `req.flood` into the declarations.
export type {} from './request-flood.js';
export { type FloodGuard, floodGuard } from './flood-guard.js';
export type { FloodGuardOptions } from './options.js';
