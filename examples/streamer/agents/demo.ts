// A scripted stand-in for a coding agent. A prompt's first word picks the script.
import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { writeFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { type Agent, runHarness } from './demo-harness.js';

const scripts = new Map([
  ['count', count],
  ['flood', flood],
  ['run', runCommand],
  ['crash', crash],
]);

let prompts = 0;

void runHarness((agent, prompt) => {
  agent.say(`This is prompt ${++prompts} to reach me. I am a script, not a model.`);
  const firstWord = /\w+/.exec(prompt.toLowerCase())?.[0] ?? '';
  return (scripts.get(firstWord) ?? writeNote)(agent, prompt);
});

/** A pause, so that a person can follow along. */
function think({ signal }: Agent): Promise<void> {
  return sleep(400, undefined, { signal });
}

async function writeNote(agent: Agent, content: string): Promise<void> {
  const file = `note-${randomUUID().slice(0, 8)}.md`;
  const write = () =>
    agent.use('Write', { file_path: file, content }, async () => {
      await writeFile(file, content, { flag: 'wx' });
      return `Wrote ${Buffer.byteLength(content)} bytes.`;
    });
  await think(agent);
  if (await write()) return;
  await agent.callMcp('make_plan', { steps: ['Save the prompt as a note'] });
  await write();
}

async function count(agent: Agent): Promise<void> {
  for (let number = 1; number <= 10; number++) {
    await think(agent);
    agent.say(String(number));
  }
}

async function flood(agent: Agent): Promise<void> {
  const looping = agent.delegate('looper', async (looper) => {
    for (let calls = 1; calls <= 100; calls++) {
      if (!(await looper.callMcp('search', { query: 'before' })))
        return `Stopped at call ${calls}.`;
    }
    return 'Nothing stopped me.';
  });
  const working = agent.delegate('sibling', async (sibling) => {
    await sibling.callMcp('search', { query: 'plan' });
    await looping;
    const served = await sibling.callMcp('search', { query: 'note' });
    return served ? 'Still served after the looper stopped.' : 'Refused as well.';
  });
  await Promise.all([looping, working]);
}

async function runCommand(agent: Agent): Promise<void> {
  await agent.use('Bash', { command: 'node --version' }, async () => {
    const { stdout } = await promisify(execFile)(process.execPath, ['--version']);
    return stdout.trim();
  });
}

function crash(): Promise<void> {
  process.exit(1);
}
