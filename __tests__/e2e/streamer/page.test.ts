import { expect, test } from '@jest/globals';
import { describeWith } from '../../support/programs.js';
import { useBrowser } from './browser.js';
import { startStreamer } from './start-streamer.js';

describeWith('chromium', 'in Chromium', () => {
  const open = useBrowser();

  test('the page shows each guard at work', async () => {
    const { link, token } = await startStreamer();
    const { page, button, see, texts } = await open(link);

    await button('Send twice').click();
    await see('.note', '1 ran, 1 replayed');
    await see('.tool.bad', 'Call make_plan before you edit.');
    await see('.tool.good', 'Wrote');
    await see('#decisions li', /replay.*idempotencyKey/);
    await see('#decisions li', /deny.*harnessGuard/);
    expect(await texts('.prompt')).toHaveLength(1);
    expect(page.url()).not.toContain(token);
    expect(await page.evaluate('document.cookie')).toBe('');

    await button('Drop the connection').click();
    await see('.note', 'Connection dropped');
    await see('.note', 'Resuming');
    await see('#connection', 'live');
    await see('.text', /^10$/);
    expect((await texts('.text')).slice(2).join(' ')).toBe('1 2 3 4 5 6 7 8 9 10');

    await button('Flood').click();
    await see('.nested .bad', 'Too many calls');
    await see('.tool.good', 'Still served after the looper stopped.');
    await see('#decisions li', /refuse.*floodGuard.*looper/);
    expect((await texts('.nested .tool')).length).toBeLessThan(10);

    await button('Run a command').click();
    await see('.approval', 'node --version');
    await page.reload();
    await see('.approval', /Expires in \d+ s/);
    await button('Approve').click();
    await see('.approval', 'approved');
    await see('.tool.good', /Bash.*v\d+/);

    await button('Run a command').click();
    await button('Approve').waitFor();
    await button('Stop').click();
    await see('.approval', 'withdrawn');
    await see('#decisions li', /stop.*turnGuard/);
    await see('#stop[aria-disabled=true]');
    expect(await texts('.prompt')).toHaveLength(5);

    await page.getByLabel('Prompt').fill('crash');
    await button('Send$').click();
    await see('.note', 'The session crashed.');
    await see('#connection', 'ended');
    await button('Delete session').click();
    await button('Delete$').click();
    await page.locator('#sessions li').waitFor({ state: 'detached' });
  });

  test('an approval that nobody answers visibly expires', async () => {
    const { button, see } = await open((await startStreamer({ APPROVAL_MS: '1000' })).link);
    await button('Run a command').click();
    await see('.approval .pill', 'expired');
    expect(await button('Approve').count()).toBe(0);
  });

  test("an agent's markup and invisible characters are shown as text", async () => {
    const { link, call, newSession } = await startStreamer();
    const { path } = await newSession();
    const { button, texts } = await open(link);
    const input = { command: 'echo "<img src=x>"\u202e' };
    const checking = call('POST', `${path}/hooks/check`, {
      session_id: 'one',
      tool: 'Bash',
      input,
    });
    await button('Deny').click();
    await checking;
    expect(await texts('.approval pre')).toEqual(['echo "<img src=x>"\\u{202e}']);
  });

  test('a waiting approval is shown even when the log has moved past it', async () => {
    const { link, call, newSession } = await startStreamer();
    const { path, send, events } = await newSession();
    await send('run');
    await events.next('approval');
    const check = { session_id: 'one', tool: 'Bash', input: { command: 'y'.repeat(16_000) } };
    for (let round = 0; round < 70; round++) {
      const checking = call('POST', `${path}/hooks/check`, check, { 'x-agent-id': `a${round}` });
      const { id } = await events.next('approval');
      await call('POST', `${path}/approvals/${id}`, { approve: false });
      await checking;
    }

    const { see, texts } = await open(link);
    await see('.note', 'earlier events are no longer kept');
    await see('.approval:not(.settled)', 'node --version');
    await see('#stop[aria-disabled=false]');
    expect(await texts('.prompt')).toEqual([]);
  });

  test('at phone width it works from the keyboard alone, and markup stays text', async () => {
    const { url, token } = await startStreamer();
    const { page, button, see, texts } = await open(url, { viewport: { width: 360, height: 740 } });
    const enter = async (text) => {
      await page.keyboard.insertText(text);
      await page.keyboard.press('Enter');
    };
    async function tabTo(name, key = 'Tab') {
      const target = button(name);
      for (let presses = 0; presses < 20; presses++) {
        if (await target.evaluate((node) => node.matches(':focus'))) break;
        await page.keyboard.press(key);
      }
      await page.keyboard.press('Enter');
    }

    await see('#token:focus');
    await enter('wrong');
    await see('#sign-in-message', 'not the token');
    await page.keyboard.press('ControlOrMeta+A');
    await enter(token);
    await tabTo('New session');
    await see('#prompt:focus');

    const markup = `run <img src=x> <b id=injected>${'wide'.repeat(50)}</b>`;
    await enter(markup);
    await tabTo('Deny', 'Shift+Tab');
    await see('.approval', 'denied');
    await see('#sessions', '<img src=x>');
    expect(await texts('.prompt')).toEqual([markup]);
    expect(await page.locator('#app img, #injected').count()).toBe(0);
    expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(360);
  });
});
