import { McpServer } from '@modelcontextprotocol/server';
import { callContext } from 'sessionward';
import { z } from 'zod';

const HANDBOOK = [
  'Make a plan before you edit.',
  'Keep each note short.',
  'Ask before you run a command.',
];

const plan = {
  description: 'Shows the user your plan. Call it before you edit any file.',
  inputSchema: z.object({ steps: z.array(z.string()).min(1) }),
};
const search = {
  description: "Searches the team's handbook.",
  inputSchema: z.object({ query: z.string() }),
};

export function createToolServer(): McpServer {
  const server = new McpServer({ name: 'streamer', version: '1.0.0' });

  server.registerTool('make_plan', plan, () => reply('The user can see your plan.'));

  server.registerTool('search', search, ({ query }, context) => {
    const found = HANDBOOK.filter((line) => line.toLowerCase().includes(query.toLowerCase()));
    // An agent past its soft cap gets less, before it gets nothing.
    const shown = callContext(context).flood?.softCapped ? found.slice(0, 1) : found;
    return reply([`${shown.length} of ${found.length} results:`, ...shown].join(' '));
  });

  return server;
}

function reply(text: string) {
  return { content: [{ type: 'text' as const, text }] };
}
