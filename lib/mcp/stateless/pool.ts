import type { McpSettings } from '../options.js';
import { Recency } from '../recency.js';
import type { ConnectableServer, McpCloseReason } from '../server/factory.js';
import type { Lease } from '../server/lease.js';
import type { Transport } from '../server/transport.js';
import type { SdkFetch } from './sdk.js';

/** A v2 server that was built for a stateless request. */
export interface StatelessServer {
  lease: Lease;
  server: ConnectableServer;
  fetch: SdkFetch;
}

export interface PooledServer extends StatelessServer {
  key: string;
  transport: Transport;
  /** The answer cache's generation when it was built. */
  generation: number;
  /** For each tool that has been called, whether its arguments are mirrored in headers. */
  mirroring: Map<string, boolean>;
  returnedAt: number;
  /** It has left our transport for the SDK's, and will not be pooled again. */
  handedOver: boolean;
}

/** Reusable servers that wait for their next stateless request. Each is lent to one at a time. */
export class ServerPool {
  readonly #byKey = new Map<string, PooledServer[]>();
  readonly #all = new Recency<PooledServer>();

  constructor(private readonly settings: McpSettings) {}

  take(key: string): PooledServer | undefined {
    const pooled = this.#byKey.get(key)?.at(-1);
    if (pooled) this.#remove(pooled);
    return pooled;
  }

  put(pooled: PooledServer): void {
    pooled.returnedAt = this.settings.core.now();
    const alike = this.#byKey.get(pooled.key);
    if (alike) alike.push(pooled);
    else this.#byKey.set(pooled.key, [pooled]);
    this.#all.use(pooled);
    if (this.#all.size > this.settings.maxSessions) this.discard(this.#all.oldest()!, 'evicted');
  }

  discard(pooled: PooledServer, reason: McpCloseReason): void {
    this.#remove(pooled);
    void pooled.lease.close(reason);
  }

  /** Discards the servers that were last used at or before the given time. */
  discardUpTo(time: number, reason: McpCloseReason): void {
    for (let oldest; (oldest = this.#all.oldest()) && oldest.returnedAt <= time;) {
      this.discard(oldest, reason);
    }
  }

  #remove(pooled: PooledServer): void {
    const alike = this.#byKey.get(pooled.key) ?? [];
    const index = alike.lastIndexOf(pooled);
    if (index < 0) return;
    alike.splice(index, 1);
    if (alike.length === 0) this.#byKey.delete(pooled.key);
    this.#all.delete(pooled);
  }
}
