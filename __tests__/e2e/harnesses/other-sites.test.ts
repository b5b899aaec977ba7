import { afterAll, beforeAll, expect, test } from '@jest/globals';
import express from 'express';
import { chromium } from 'playwright-core';
import { floodGuard, harnessGuard } from 'sessionward';
import { playHarness } from '../../harness/guarded-app.js';
import { describeWith, findProgram } from '../../support/programs.js';
import { testRegistry } from '../../support/registry.js';
import { serve } from '../../support/serve.js';

const PAGES = {
  image: (url) => `<img src="${url}">`,
  'image with no referrer': (url) => `<img referrerpolicy="no-referrer" src="${url}">`,
  frame: (url) => `<iframe src="${url}"></iframe>`,
  link: (url) => `<a href="${url}" rel="noreferrer"></a><script>document.links[0].click()</script>`,
  form: (url) =>
    `<form action="${url}"><input name="tool" value="Read"><input name="session_id" value="s1"></form>
     <script>document.forms[0].submit()</script>`,
  fetch: (url) => `<script>fetch('${url}', { mode: 'no-cors', method: 'HEAD' })</script>`,
};

describeWith('chromium', 'GET /check in Chromium', () => {
  let browser;
  beforeAll(async () => {
    const hosts = '--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1';
    const args = ['--disable-gpu', '--no-proxy-server', hosts];
    browser = await chromium.launch({ executablePath: findProgram('chromium'), args });
  }, 60_000);
  afterAll(() => browser?.close());

  /** Opens a page that calls the guard, and gives the status that its call got. */
  async function visit(siteHost, guardHost, htmlOf) {
    const { registry } = testRegistry();
    const flood = floodGuard({ registry, blockAfter: 1 });
    let answered;
    const status = new Promise((resolve) => (answered = resolve));
    const watch = (_req, res, next) => (res.on('finish', () => answered(res.statusCode)), next());
    const url = await serve(express().use('/check', watch).use(harnessGuard({ registry, flood })));
    const html = htmlOf(`${url.replace('127.0.0.1', guardHost)}/check?session_id=s1&tool=Read`);
    const site = await serve(express().get('/', (_req, res) => res.send(html)));
    const page = await browser.newPage();
    await page.goto(site.replace('127.0.0.1', siteHost), { waitUntil: 'commit' });
    const result = { status: await status, agentMayRun: await playHarness(url).mayRun('ls') };
    await page.close();
    return result;
  }

  // Over plain HTTP, only a loopback host is sent Sec-Fetch headers.
  const cases = ['127.0.0.1', 'hooks.test'].flatMap((host) =>
    Object.keys(PAGES).map((kind) => [kind, host]),
  );
  test.each(cases)(
    "another site's %s spends no budget at %s",
    async (kind, host) => {
      expect(await visit('site.test', host, PAGES[kind])).toEqual({
        status: 403,
        agentMayRun: true,
      });
    },
    60_000,
  );

  test('an allowed page is served, and charged', async () => {
    expect(await visit('127.0.0.1', '127.0.0.1', PAGES.image)).toEqual({
      status: 200,
      agentMayRun: false,
    });
  }, 60_000);
});
