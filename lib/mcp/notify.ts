import type { Change } from './relay.js';

/** Each reaches the listeners of both eras, on every instance, and never rejects. */
export interface McpNotifier {
  toolsChanged(this: void): Promise<void>;
  promptsChanged(this: void): Promise<void>;
  resourcesChanged(this: void): Promise<void>;
  /** Reaches the clients that have subscribed to this URI. */
  resourceUpdated(this: void, uri: string | URL): Promise<void>;
}

export function notifier(announce: (change: Change) => Promise<void>): McpNotifier {
  return {
    toolsChanged: () => announce({ kind: 'tools' }),
    promptsChanged: () => announce({ kind: 'prompts' }),
    resourcesChanged: () => announce({ kind: 'resources' }),
    resourceUpdated: (uri) => announce({ kind: 'resource', uri: String(uri) }),
  };
}
