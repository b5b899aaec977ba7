import { once } from 'node:events';
import { McpServer } from '@modelcontextprotocol/sdk/server/mcp.js';
import { callContext } from 'sessionward';

const text = (value) => ({ content: [{ type: 'text', text: JSON.stringify(value) }] });

export function buildServer({ name, registry, report }, { onClose }) {
  const server = new McpServer({ name, version: '1.0.0' }, { capabilities: { logging: {} } });
  onClose((reason) => report('server closed', reason));

  server.registerTool('whoami', {}, (extra) => {
    const { caller, flood } = callContext(extra);
    const client = server.server.getClientVersion().name;
    return text({ servedBy: name, client, agent: caller.agent, count: flood.count });
  });

  server.registerTool('make_plan', {}, async (extra) => {
    await registry.mark(callContext(extra).caller, 'plan');
    return text('planned');
  });

  server.registerTool('wait', {}, async ({ signal }) => {
    report('waiting');
    await once(signal, 'abort');
    report('cancelled');
    return text('cancelled');
  });

  server.registerTool('ask', {}, async ({ requestId }) => {
    const requestedSchema = { type: 'object', properties: { colour: { type: 'string' } } };
    const question = { message: 'Which colour?', requestedSchema };
    const answer = await server.server.elicitInput(question, { relatedRequestId: requestId });
    return text({ servedBy: name, ...answer.content });
  });

  server.registerTool('announce', {}, async () => {
    await server.sendLoggingMessage({ level: 'info', data: `from ${name}` });
    return text('announced');
  });
  return server;
}
