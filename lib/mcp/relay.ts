import { andThen, type Awaitable } from '../awaitable.js';
import type { Fields, Subscription } from '../store/contract.js';
import type { McpSettings } from './options.js';
import { jsonOf, type RpcNotification, type RpcResponse } from './protocol/messages.js';

export type Change =
  { kind: 'tools' | 'prompts' | 'resources' } | { kind: 'resource'; uri: string };

export type SessionNews = { id: string } & (
  | { type: 'deleted' }
  | { type: 'record'; fields: Fields }
  /** From the client, for a server that another instance may hold. */
  | { type: 'inbound'; message: RpcNotification | RpcResponse }
  /** Asks who has the GET stream. That instance says `listening`, and is sent `outbound`. */
  | { type: 'seeking' }
  | { type: 'listening'; replaces: boolean }
  | { type: 'outbound'; messages: string[] }
);

export type News = SessionNews | { type: 'change'; change: Change } | { type: 'stale-cache' };

/** How one router talks to itself on the other instances. */
export class Relay {
  readonly #settings: McpSettings;
  readonly #subscription: Subscription;

  constructor(settings: McpSettings, hear: (news: News) => void) {
    const { core, name } = settings;
    this.#settings = settings;
    this.#subscription = core.store.subscribe(name, (text) => {
      if (text.startsWith(core.instanceId)) return;
      hear(JSON.parse(text.slice(core.instanceId.length)) as News);
    });
  }

  /** Whether the store took it. Never rejects. */
  tell(news: News): Awaitable<boolean> {
    const { core, name } = this.#settings;
    const json = jsonOf(news);
    if (json === undefined) return true;
    return andThen(
      core.store.publish(name, core.instanceId + json),
      () => true,
      () => false,
    );
  }

  close(): void {
    this.#subscription.cancel();
  }
}
