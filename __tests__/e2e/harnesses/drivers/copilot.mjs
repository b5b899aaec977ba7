import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { installed, put } from './files.mjs';

export const copilot = {
  program: installed(`@github/copilot-linux-${process.arch}/copilot`),
  machineSettings: '/etc/github-copilot',

  configure({ home, modelUrl, mcp }) {
    const headers = mcp?.tokenEnv && { Authorization: `Bearer \${${mcp.tokenEnv}}` };
    const mcpServers = mcp ? { app: { type: 'http', url: mcp.url, headers, tools: ['*'] } } : {};
    put(join(home, '.copilot/mcp-config.json'), { mcpServers });
    return {
      COPILOT_OFFLINE: 'true',
      // This also trusts the folder.
      COPILOT_ALLOW_ALL: 'true',
      COPILOT_AUTO_UPDATE: 'false',
      COPILOT_PROVIDER_BASE_URL: `${modelUrl}/v1`,
      COPILOT_PROVIDER_API_KEY: 'dummy',
      COPILOT_MODEL: 'scripted',
      // It unpacks itself here, which is slow, so all runs share one.
      XDG_CACHE_HOME: join(tmpdir(), 'copilot-cache'),
    };
  },

  args: (prompt) => ['-p', prompt],

  tools: {
    shell: (command) => ({ name: 'bash', input: { command, description: 'Run' } }),
    write: (path, file_text) => ({ name: 'create', input: { path, file_text } }),
    mcp: (tool, input = {}) => ({ name: `app-${tool}`, input }),
    subagent: (prompt) => [
      {
        name: 'task',
        input: {
          name: 'help',
          description: 'Help',
          prompt,
          agent_type: 'general-purpose',
          mode: 'sync',
        },
      },
    ],
  },
};
