import { execFileSync } from 'node:child_process';

const BRANCH = 'entire/checkpoints/v1';

/** The tool calls in a clone's transcripts of Claude Code and Codex, each once, in their order. */
export function callsIn(clone) {
  const git = (...args) =>
    execFileSync('git', ['-C', clone, ...args], { maxBuffer: 2 ** 29, stdio: 'pipe' }).toString();
  const listing = git('ls-tree', '-r', BRANCH).split('\n');
  const blobs = listing
    .filter((row) => row.endsWith('full.jsonl'))
    .map((row) => row.split(/\s/)[2]);
  const calls = new Map();
  for (const blob of new Set(blobs)) {
    const codex = {};
    for (const row of attempt(() => git('cat-file', 'blob', blob))?.split('\n') ?? []) {
      const entry =
        /"(?:tool_use|function_call"|session_meta")/.test(row) && attempt(() => JSON.parse(row));
      if (entry?.payload) readCodex(entry.payload, codex, calls);
      else if (Array.isArray(entry?.message?.content)) readClaude(entry, calls);
    }
  }
  return [...calls.values()].filter(({ session }) => session);
}

function readClaude({ sessionId: session, cwd, message }, calls) {
  for (const { type, id, name, input } of message.content) {
    if (type !== 'tool_use' || calls.has(id)) continue;
    calls.set(id, { session, cwd, line: name === 'Bash' ? input?.command : undefined });
  }
}

function readCodex({ type, id, cwd, name, call_id: callId, arguments: json }, codex, calls) {
  if (type === undefined && cwd) Object.assign(codex, { session: id, cwd });
  if (type !== 'function_call' || name !== 'exec_command') return;
  const { cmd, workdir } = attempt(() => JSON.parse(json)) ?? {};
  calls.set(callId, { ...codex, workdir, line: cmd });
}

/** A clone may lack its largest files, and a transcript may be cut short. */
function attempt(work) {
  try {
    return work();
  } catch {
    return undefined;
  }
}
