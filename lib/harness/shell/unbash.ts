// unbash is ESM-only, so the build replaces this module with a CommonJS bundle of it.
export { forEachChild, parse } from 'unbash';
export type { Command, SyntaxNode } from 'unbash';
