import { afterAll, afterEach, beforeAll, expect } from '@jest/globals';
import { chromium } from 'playwright-core';
import { findProgram } from '../../support/programs.js';

/** Runs Chromium for the enclosing `describe`. One test's tabs share cookies and connections. */
export function useBrowser() {
  let browser;
  let context;
  const faults = [];

  beforeAll(async () => {
    const executablePath = findProgram('chromium');
    browser = await chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic'] });
  });
  afterEach(async () => {
    await context?.close();
    context = undefined;
    expect(faults.splice(0)).toEqual([]);
  });
  afterAll(() => browser?.close());

  return async function open(url, options) {
    context ??= await browser.newContext(options);
    const page = await context.newPage();
    page.on('pageerror', (error) => faults.push(error.message));
    page.on(
      'console',
      (entry) => /Security Policy/.test(entry.text()) && faults.push(entry.text()),
    );
    page.on('request', (request) => {
      const { origin, search } = new URL(request.url());
      if (!url.startsWith(origin) || /token/i.test(search)) faults.push(request.url());
    });
    await page.goto(url);

    const button = (name) => page.getByRole('button', { name: new RegExp(`^${name}`) });
    const find = (selector, hasText) => page.locator(selector, { hasText }).first();
    const box = page.getByLabel('Prompt');
    return {
      page,
      button,
      box,
      see: (selector, hasText) => find(selector, hasText).waitFor(),
      gone: (selector, hasText) => find(selector, hasText).waitFor({ state: 'hidden' }),
      texts: (selector) => page.locator(selector).allTextContents(),
      submit: async (text) => {
        await box.fill(text);
        await button('Send$').click();
      },
    };
  };
}
