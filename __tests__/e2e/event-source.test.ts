import { expect, test } from '@jest/globals';
import express from 'express';
import { chromium } from 'playwright-core';
import { eventStream } from 'sessionward';
import { watchEvents } from '../support/events.js';
import { describeWith, findProgram } from '../support/programs.js';
import { serve } from '../support/serve.js';

describeWith('chromium', "a browser's EventSource", () => {
  test('past maxViewers, gets in once there is room', async () => {
    const stream = eventStream({ maxViewers: 1, keepAliveMs: 200 });
    stream.send('line', 'hello');
    const app = express().get('/events', stream.serve);
    const url = await serve(app.get('/', (_req, res) => res.send('<p>')));
    const first = await watchEvents(`${url}/events`);

    const args = ['--disable-gpu', '--disable-quic'];
    const browser = await chromium.launch({ executablePath: findProgram('chromium'), args });
    try {
      const page = await browser.newPage();
      await page.goto(url);
      await page.evaluate(`new Promise((turnedAway) => {
        const source = new EventSource('/events');
        source.onerror = () => turnedAway();
        window.line = new Promise((got) => source.addEventListener('line', (e) => got(e.data)));
      })`);
      await first.leave();
      expect(await page.evaluate('window.line')).toBe('"hello"');
    } finally {
      await browser.close();
    }
  }, 60_000);
});
