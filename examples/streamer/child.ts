import { spawn } from 'node:child_process';
import type { Readable } from 'node:stream';

const MAX_LINE_LENGTH = 4 * 2 ** 20;
const GRACE_MS = 2000;

export interface Launch {
  command: string;
  args: string[];
  cwd: string;
  env: NodeJS.ProcessEnv;
}

export interface Child {
  write(message: object): void;
  /** Asks the child and all that it started to exit, then insists. */
  stop(): void;
  /** Says how the child ended, once its last line has been delivered. */
  closed: Promise<string>;
}

export function startChild(launch: Launch, onLine: (line: string) => void): Child {
  const { command, args, cwd, env } = launch;
  // Detached, the child leads a process group, and one signal reaches its own children too.
  const child = spawn(command, args, { cwd, env, detached: true });
  let deadline: NodeJS.Timeout | undefined;

  function signalGroup(signal: NodeJS.Signals): void {
    try {
      if (child.pid) process.kill(-child.pid, signal);
    } catch {
      // The group is empty already.
    }
  }

  function kill(): void {
    signalGroup('SIGKILL');
    // A process that left the group could hold the pipes open for ever.
    child.stdout.destroy();
    child.stderr.destroy();
  }

  function stop(): void {
    signalGroup('SIGTERM');
    deadline ??= setTimeout(kill, GRACE_MS);
  }

  const closed = new Promise<string>((resolve) => {
    child.on('error', (error) => resolve(`could not start (${error.message})`));
    child.on('close', (code, signal) => resolve(`exited with ${signal ?? `code ${code}`}`));
  }).finally(() => {
    signalGroup('SIGKILL');
    clearTimeout(deadline);
  });

  child.on('exit', stop);
  // A write fails only when the child is gone, and `closed` reports that.
  child.stdin.on('error', () => {});
  readLines(child.stdout, onLine);
  readLines(child.stderr, onLine);

  return { write: (message) => child.stdin.write(`${JSON.stringify(message)}\n`), stop, closed };
}

/** Unlike `readline`, this keeps only the start of a line that never ends. */
function readLines(stream: Readable, onLine: (line: string) => void): void {
  let line = '';
  stream.setEncoding('utf8');
  stream.on('data', (chunk: string) => {
    for (const [index, piece] of chunk.split('\n').entries()) {
      if (index > 0) flush();
      line += piece.slice(0, MAX_LINE_LENGTH - line.length);
    }
  });
  stream.on('end', flush);

  function flush(): void {
    if (line.trim()) onLine(line);
    line = '';
  }
}
