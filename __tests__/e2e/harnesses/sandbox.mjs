import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { networkInterfaces, tmpdir } from 'node:os';
import { join } from 'node:path';
import { DRIVERS } from './drivers/index.mjs';

if (Object.keys(networkInterfaces()).join() !== 'lo') {
  throw new Error('Scenarios run only in the namespace that npm run test:harnesses makes.');
}

/** A scratch HOME, an empty project folder, and all the variables that a harness may have. */
export function sandbox(harness) {
  const { machineSettings } = DRIVERS[harness];
  if (existsSync(machineSettings)) {
    throw new Error(`${harness} would obey this machine's settings in ${machineSettings}.`);
  }
  const folder = mkdtempSync(join(tmpdir(), `${harness}-`));
  const [home, project, temporary] = ['home', 'project', 'tmp'].map((name) => join(folder, name));
  for (const each of [home, project, temporary]) mkdirSync(each);
  const { PATH } = process.env;
  // A login shell would take the machine's PATH from /etc/profile.
  writeFileSync(join(home, '.profile'), `export PATH='${PATH}'\n`);
  const env = { PATH, HOME: home, TMPDIR: temporary, SHELL: join(PATH, 'bash'), NO_COLOR: '1' };
  return { home, project, env };
}

/** Serves an app on loopback until `stop` or the end of the test. */
export async function listen(t, app) {
  const server = createServer(app).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const stop = () => server.close().closeAllConnections();
  t.after(stop);
  return { url: `http://127.0.0.1:${server.address().port}`, stop };
}
