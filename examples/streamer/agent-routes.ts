import { floodGuard, harnessGuard, mcpSessionRouter, type Registry } from 'sessionward';
import type { Sessions } from './sessions.js';
import { settings } from './settings.js';
import { createToolServer } from './tools.js';

/** The two routes that a child calls: its harness's hooks, and its MCP tools. */
export function agentRoutes(registry: Registry, sessions: Sessions) {
  // One budget for each agent and subagent. A call that passes both routes is charged once.
  const flood = floodGuard({ registry, name: 'tools', softCapAfter: 20, blockAfter: 60 });

  const hooks = harnessGuard({
    registry,
    flood,
    gates: [
      {
        name: 'plan',
        blocks: [{ kind: 'write' }],
        openedBy: [{ tool: 'make_plan' }],
        hint: 'Call make_plan before you edit.',
      },
    ],
    rules: [
      async ({ tool, caller, input, signal }) => {
        if (tool !== 'Bash') return undefined;
        const approvals = sessions.find(caller.session!)?.approvals;
        const outcome = (await approvals?.ask(String(input.command), signal)) ?? 'withdrawn';
        if (outcome === 'approved') return undefined;
        return {
          deny: `A person must approve each command, and this request ended as "${outcome}".`,
        };
      },
    ],
    // Each deadline outlasts the one inside it: the approval, this rule, the agent's hook.
    ruleTimeoutMs: settings.APPROVAL_MS + 5000,
  });

  const mcp = mcpSessionRouter({ registry, flood, server: createToolServer, reusable: true });

  return { hooks, mcp };
}
