import { McpServer } from '@modelcontextprotocol/sdk/server/mcp.js';
import express from 'express';
import { mcpSessionRouter } from 'sessionward';

const text = (value) => ({ content: [{ type: 'text', text: String(value) }] });

/** One router, whose `slow` and `count` tools wait for `released` before they finish. */
export function buildApp({ name, registry, report, released }) {
  function server() {
    const mcp = new McpServer({ name, version: '1.0.0' }, { capabilities: { logging: {} } });
    mcp.registerTool('slow', {}, async () => {
      await released;
      report('answered');
      return text(name);
    });
    mcp.registerTool('count', {}, async ({ sendNotification }) => {
      for (let progress = 1; progress <= 100; progress += 1) {
        if (progress === 51) await released;
        const params = { progressToken: 'p', progress };
        await sendNotification({ method: 'notifications/progress', params });
      }
      return text(name);
    });
    mcp.registerTool('say', {}, async () => {
      await mcp.sendLoggingMessage({ level: 'info', data: name });
      return text('said');
    });
    return mcp;
  }
  return express().use('/mcp', mcpSessionRouter({ registry, server }));
}
