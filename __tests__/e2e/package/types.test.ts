import { symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { root, run, scratchFolder } from '../../support/package.js';

const PROGRAM = `
import type { OAuthTokenVerifier } from '@modelcontextprotocol/sdk/server/auth/provider.js';
import type { AuthInfo } from '@modelcontextprotocol/server';
import { createRegistry, floodGuard, harnessGuard, type VerifyToken } from 'sessionward';

declare const objectId: { toHexString(): string };
declare const user: { id: string };
declare const v1: OAuthTokenVerifier['verifyAccessToken'];
declare const v2: (token: string) => Promise<AuthInfo>;

export const verifiers: VerifyToken[] = [v1, v2];
createRegistry({ identify: (req) => ({ principal: objectId, tenant: req.headers['x-shop'] }) });
floodGuard({ key: async (req) => req.params.worker });
harnessGuard({ flood: floodGuard() });

// @ts-expect-error A whole user is no id.
createRegistry({ identify: () => ({ principal: user }) });
// @ts-expect-error An await has been forgotten.
createRegistry({ identify: () => ({ principal: Promise.resolve('ann') }) });
// @ts-expect-error A whole user is no id.
void floodGuard().record({ principal: user });
// @ts-expect-error There is no such code.
createRegistry().on('decision', ({ code }) => code === 'agent_limit_reachd');
`;

test('the types take ids and SDK verifiers, and refuse promises, whole users and typos', async () => {
  const folder = scratchFolder();
  const config = { extends: join(root, 'tsconfig.json'), include: ['.'] };
  writeFileSync(join(folder, 'program.mts'), PROGRAM);
  writeFileSync(join(folder, 'tsconfig.json'), JSON.stringify(config));
  symlinkSync(join(root, 'node_modules'), join(folder, 'node_modules'), 'junction');
  expect(await run(folder, join(root, 'node_modules/.bin/tsc'))).toBe('');
}, 120_000);
