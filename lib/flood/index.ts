export { type FloodGuard, floodGuard } from './flood-guard.js';
export type { FloodGuardOptions } from './options.js';
