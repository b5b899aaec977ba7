import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, test } from '@jest/globals';
import express from 'express';
import { eventStream } from 'sessionward';
import { scratchFolder } from '../support/package.js';
import { freePort, untilListening } from '../support/ports.js';
import { describeWith } from '../support/programs.js';
import { testRegistry } from '../support/registry.js';
import { serve } from '../support/serve.js';
import { clientOf, ERAS, mountService } from './service.js';

describeWith('nginx', 'behind nginx at its default proxy settings', () => {
  let nginx;
  afterEach(async () => {
    if (nginx.kill()) await once(nginx, 'exit');
  });

  async function setUp() {
    const events = eventStream();
    const app = express().get('/events', events.serve);
    const service = mountService(app, testRegistry().registry);
    const [upstream, port, folder] = [await serve(app), await freePort(), scratchFolder()];
    const temporary = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'];
    chmodSync(folder, 0o755);
    writeFileSync(
      join(folder, 'nginx.conf'),
      `daemon off; pid nginx.pid; events {}
       http {
         access_log off;
         ${temporary.map((kind) => `${kind}_temp_path ${kind};`).join(' ')}
         server { listen 127.0.0.1:${port}; location / { proxy_pass ${upstream}; } }
       }`,
    );
    nginx = spawn('nginx', ['-p', folder, '-c', 'nginx.conf', '-e', 'stderr']);
    await untilListening(nginx, port);
    const url = `http://127.0.0.1:${port}`;
    return { url, events, service, client: clientOf(url, { Authorization: 'Bearer team' }) };
  }

  test('a retry is replayed', async () => {
    const { client } = await setUp();
    const [first, second] = await Promise.all([client.prompt(), client.prompt()]);
    expect([(await first.json()).run, (await second.json()).run]).toEqual([1, 1]);
  });

  test.each(ERAS)('a %s tool streams its progress, and opens a gate', async (era) => {
    const { client, service } = await setUp();
    const call = await client.connect(era);
    expect(await call('wait', undefined, { onprogress: service.release })).toBe('released');

    expect(await client.hook('Write')).toContain('Get approval.');
    await call('approve');
    expect(await client.hook('Write')).toBeUndefined();
  });

  test('an event arrives while its stream is still open', async () => {
    const { url, events } = await setUp();
    const reader = (await fetch(`${url}/events`)).body.getReader();
    events.send('line', 'first');
    expect(Buffer.from((await reader.read()).value).toString()).toContain('data: "first"');
    await reader.cancel();
  });
});
