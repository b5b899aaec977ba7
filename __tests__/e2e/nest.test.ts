import { symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { snippetsOf } from '../support/markdown.js';
import { root, run, scratchFolder } from '../support/package.js';

const recipe = snippetsOf('docs/recipes.md').find((code) => code.includes('NestInterceptor'));

const PROGRAM = `${recipe}
import 'reflect-metadata';
import { Controller, Module, Post, Req, UnauthorizedException, UseGuards } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';

const signedIn = new Set(['ann', 'bob']);
let runs = 0;

class Auth {
  canActivate(context) {
    const req = context.switchToHttp().getRequest();
    req.user = { id: req.get('authorization') };
    if (!signedIn.has(req.user.id)) throw new UnauthorizedException();
    return true;
  }
}

@Controller()
@UseGuards(Auth)
class Chat {
  @Post('chat')
  chat(@Req() req) {
    return { answerFor: req.user.id, run: ++runs };
  }
}

@Module({ controllers: [Chat] })
class App {}

const app = await NestFactory.create(App, { logger: false });
await app.useGlobalInterceptors(new Sessionward()).listen(0, '127.0.0.1');
const post = async (authorization, key) => {
  const headers = { authorization, 'idempotency-key': key };
  const response = await fetch((await app.getUrl()) + '/chat', { method: 'POST', headers });
  return [response.status, (await response.json()).run];
};

const seen = { first: await post('ann', 'k'), retry: await post('ann', 'k') };
for (let call = 2; call <= 61; call++) seen.last = await post('ann', 'k' + call);
seen.other = await post('bob', 'k');
signedIn.delete('ann');
seen.revoked = await post('ann', 'k');
console.log(JSON.stringify(seen));
await app.close();
`;

test("the manual's NestJS recipe sees the user, and replays nothing to a revoked one", async () => {
  const folder = scratchFolder();
  const compilerOptions = { experimentalDecorators: true };
  const config = { extends: join(root, 'tsconfig.json'), compilerOptions, include: ['.'] };
  writeFileSync(join(folder, 'main.mts'), PROGRAM);
  writeFileSync(join(folder, 'tsconfig.json'), JSON.stringify(config));
  symlinkSync(join(root, 'node_modules'), join(folder, 'node_modules'), 'junction');

  expect(JSON.parse(await run(folder, process.execPath, '--import', 'tsx', 'main.mts'))).toEqual({
    first: [201, 1],
    retry: [201, 1],
    last: [429, null],
    other: [201, 61],
    revoked: [401, null],
  });
}, 60_000);
