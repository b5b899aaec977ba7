import { McpServer } from '@modelcontextprotocol/server';

/** An MCP server with one tool, which takes no arguments and answers with its handler's text. */
export function serverWithTool(name, handler) {
  const server = new McpServer({ name: 'app', version: '1.0.0' });
  server.registerTool(name, { description: name }, async (context) => ({
    content: [{ type: 'text', text: await handler(context) }],
  }));
  return server;
}
