import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { installed, put } from './files.mjs';

export const opencode = {
  program: installed(`opencode-linux-${process.arch}/bin/opencode`),
  machineSettings: '/etc/opencode',

  configure({ home, project, modelUrl, mcp }) {
    const headers = mcp?.tokenEnv && { Authorization: `Bearer {env:${mcp.tokenEnv}}` };
    const scripted = {
      npm: '@ai-sdk/openai-compatible',
      options: { baseURL: `${modelUrl}/v1`, apiKey: 'dummy' },
      models: { scripted: { tool_call: true } },
    };
    const folder = join(home, '.config/opencode');
    put(join(folder, 'opencode.json'), {
      autoupdate: false,
      share: 'disabled',
      model: 'scripted/scripted',
      provider: { scripted },
      mcp: mcp ? { app: { type: 'remote', url: mcp.url, headers, oauth: false } } : {},
    });
    // It would otherwise spend a minute on trying to install its plugin types in each folder.
    const dependencies = { '@opencode-ai/plugin': '*' };
    for (const each of [folder, join(project, '.opencode')]) {
      put(join(each, 'package.json'), { dependencies });
      put(join(each, 'package-lock.json'), { packages: { '': { dependencies } } });
      mkdirSync(join(each, 'node_modules'));
    }
    return {
      OPENCODE_DISABLE_MODELS_FETCH: '1',
      OPENCODE_DISABLE_AUTOUPDATE: '1',
      OPENCODE_DISABLE_LSP_DOWNLOAD: '1',
      OPENCODE_DISABLE_DEFAULT_PLUGINS: '1',
      PWD: project,
    };
  },

  args: (prompt) => ['run', prompt],

  tools: {
    shell: (command) => ({ name: 'bash', input: { command, description: 'Run' } }),
    write: (filePath, content) => ({ name: 'write', input: { filePath, content } }),
    mcp: (tool, input = {}) => ({ name: `app_${tool}`, input }),
    subagent: (prompt) => [
      { name: 'task', input: { description: 'Help', prompt, subagent_type: 'general' } },
    ],
  },
};
