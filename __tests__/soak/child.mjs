import assert from 'node:assert/strict';
import { fork } from 'node:child_process';
import { once } from 'node:events';

/** Starts a server of this folder, whose first message is its port. */
export async function startChild(file, settings, execArgv = []) {
  const child = fork(new URL(file, import.meta.url), [JSON.stringify(settings)], { execArgv });
  process.on('exit', () => child.kill('SIGKILL'));
  const exited = once(child, 'exit');

  async function answer() {
    const failure = exited.then((end) => assert.fail(`The server exited: ${JSON.stringify(end)}`));
    return (await Promise.race([once(child, 'message'), failure]))[0];
  }

  return {
    port: await answer(),
    report: () => (child.send('report'), answer()),
    /** The channel would keep the child alive, so it goes first. */
    async terminate() {
      if (child.connected) child.disconnect();
      const late = setTimeout(() => assert.fail('The server outlived its SIGTERM.'), 60_000);
      child.kill('SIGTERM');
      assert.deepEqual(await exited, [0, null], 'The server did not exit by itself.');
      clearTimeout(late);
    },
  };
}
