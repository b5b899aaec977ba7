// Plan before editing. Run it with: npx tsx examples/plan-gate.ts
import { createServer } from 'node:http';
import express from 'express';
import { harnessGuard } from 'sessionward';

export const app = express().use(
  '/hooks',
  harnessGuard({
    gates: [
      {
        name: 'plan',
        // This takes in the shell's edits, such as `cat >` and `sed -i`.
        blocks: [{ kind: 'write' }],
        openedBy: [
          { kind: 'write', path: 'PLAN.md' },
          // Codex never reports how a shell command ended, so there `cat > PLAN.md` is taken on trust.
          { kind: 'write', path: 'PLAN.md', harness: 'codex', outcome: 'any' },
          // In its plan mode, Claude Code may write no file but this one.
          { kind: 'write', path: '**/.claude/plans/*.md' },
          { tool: 'make_plan' },
        ],
        hint: 'Write your plan to PLAN.md before you edit anything else.',
      },
    ],
  }),
);

if (require.main === module) {
  const port = Number(process.env.PORT ?? 3000);
  createServer(app).listen(port, '127.0.0.1', () => {
    console.log(`Next: npx sessionward install claude --url http://127.0.0.1:${port}/hooks`);
  });
}
