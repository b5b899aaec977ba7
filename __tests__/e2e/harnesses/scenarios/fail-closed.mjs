import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import express from 'express';
import { drive, HARNESSES } from '../drive.mjs';
import { guardServer } from '../guard-server.mjs';
import { listen } from '../sandbox.mjs';

const filesIn = (project) => readdirSync(project).filter((name) => name.endsWith('.txt'));
const writing = (names) => (tools, folder) =>
  names.map((name) => tools.write(join(folder, `${name}.txt`), 'one\n'));

/** What an app in front of the guard may answer. */
const ANSWERS = {
  unauthorized: (res) => res.sendStatus(401),
  'too-large': (res) => res.sendStatus(413),
  'too-many': (res) => res.status(429).json({}),
  redirect: (res) => res.redirect('/login'),
  page: (res) => res.send('<!doctype html><title>Sign in</title>'),
  silence: () => {},
  pass: (res) => res.json({}),
};

for (const harness of HARNESSES) {
  await test(`${harness} is blocked while the server is down, and does not loop`, async (t) => {
    const { hooksUrl, stop } = await guardServer(t, {});
    stop();
    const { project, requests } = await drive(t, harness, { hooksUrl, turns: writing(['a']) });
    assert.deepEqual(filesIn(project), []);
    assert.equal(requests, 2);
  });

  await test(`${harness} goes on while the server is down, with --fail-open`, async (t) => {
    const { hooksUrl, stop } = await guardServer(t, {});
    stop();
    const options = { hooksUrl, hookFlags: ['--fail-open'], turns: writing(['a']) };
    assert.deepEqual(filesIn((await drive(t, harness, options)).project), ['a.txt']);
  });

  await test(`${harness} is blocked by any answer that is not the guard's`, async (t) => {
    const app = express().use(express.json(), (req, res) => {
      const name = /([\w-]+)\.txt/.exec(JSON.stringify(req.body?.tool_input))?.[1];
      ANSWERS[name ?? 'page'](res);
    });
    const { project } = await drive(t, harness, {
      hooksUrl: (await listen(t, app)).url,
      hookFlags: ['--timeout-ms=4000'],
      turns: writing(Object.keys(ANSWERS)),
    });
    assert.deepEqual(filesIn(project), ['pass.txt']);
  });
}
