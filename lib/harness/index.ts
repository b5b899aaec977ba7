export type { ToolCall } from './call.js';
export type { Gate } from './gates/gate.js';
export type { Matcher } from './gates/matcher.js';
export { harnessGuard } from './harness-guard.js';
export { hookConfig } from './hook-config.js';
export type { HarnessName, HookConfig, HookConfigOptions } from './hook-config.js';
export type { HarnessGuardOptions } from './options.js';
export type { Rule } from './rules.js';
