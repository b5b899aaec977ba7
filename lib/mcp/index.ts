export { type CallContext, callContext } from './call-context.js';
export type { McpNotifier } from './notify.js';
export type { McpSessionRouterOptions } from './options.js';
export { type McpSessionRouter, mcpSessionRouter } from './router.js';
export type { McpCloseReason, McpServerContext } from './server/factory.js';
