import { setTimeout as sleep } from 'node:timers/promises';
import type { Subscription } from '../contract.js';
import { Listeners } from '../listeners.js';
import { warn } from '../warning.js';
import type { Driver, Listening } from './client.js';
import type { Link } from './link.js';
import { script } from './script.js';

const HEARTBEAT_MS = 2000;
const RETRY_MS = 200;
const CONNECT_TIMEOUT_MS = 10_000;

/** Only Redis sees the root as the client's own `keyPrefix` leaves it. */
const CHANNEL = `root .. 'messages:' .. input`;
const NAME_CHANNEL = script(`return ${CHANNEL}`);
/** Sent whole, since a message resent after NOSCRIPT could fall behind a later one. */
const PUBLISH = { source: script(`return call('PUBLISH', ${CHANNEL}, ARGV[3])`).source };

/** Carries all the store's channels over one Redis channel, and one connection of our own. */
export class Bus {
  readonly #link: Link;
  readonly #driver: Driver;
  readonly #listeners = new Listeners();
  readonly #closing = new AbortController();
  #firstAttempt: Promise<void> | undefined;
  #connection: Listening | undefined;
  #heard = false;
  #warned = false;

  constructor(link: Link, driver: Driver) {
    this.#link = link;
    this.#driver = driver;
  }

  async publish(channel: string, message: string): Promise<void> {
    await this.#send(JSON.stringify([channel, message]));
  }

  subscribe(channel: string, listener: (message: string) => void): Subscription {
    this.#firstAttempt ??= new Promise((settle) => {
      setTimeout(settle, this.#link.timeoutMs).unref();
      // Rejects only when it is closed.
      this.#stayConnected(settle).catch(() => settle());
    });
    return { ready: this.#firstAttempt, cancel: this.#listeners.add(channel, listener) };
  }

  close(): void {
    this.#closing.abort();
    this.#disconnect();
  }

  /**
   * The clients resubscribe by themselves after most outages. Listening for a heartbeat covers the
   * rest: a client set not to reconnect, a silently dropped connection, a node that has left.
   */
  async #stayConnected(onAttempt: () => void): Promise<never> {
    for (;;) {
      this.#closing.signal.throwIfAborted();
      const connected = await this.#connect();
      onAttempt();
      if (connected) while (await this.#stillHears());
      // Asking for the channel's name again is cheap, and opening another connection is not.
      else await this.#pause(this.#connection ? HEARTBEAT_MS : RETRY_MS);
      this.#disconnect();
    }
  }

  async #connect(): Promise<boolean> {
    const link = this.#link;
    const naming = link.run<Buffer>(link.shards[0]!, NAME_CHANNEL, this.#driver.database);
    const channel = await naming.catch(() => undefined);
    if (!channel || this.#closing.signal.aborted) return false;
    try {
      this.#connection = this.#driver.listen(channel.toString(), (text) => this.#receive(text));
      const subscribed = this.#connection.subscribed.then(() => true);
      return await Promise.race([subscribed, this.#pause(CONNECT_TIMEOUT_MS).then(() => false)]);
    } catch (error) {
      if (!this.#warned && !this.#closing.signal.aborted) {
        warn('subscribe_failed', `This instance cannot hear the others yet: ${String(error)}`);
      }
      this.#warned = true;
      return false;
    }
  }

  /** Any instance's message will do, so a busy channel carries no heartbeats. */
  async #stillHears(): Promise<boolean> {
    this.#heard = false;
    await this.#pause(HEARTBEAT_MS);
    if (this.#heard) return true;
    // With Redis itself away, silence says nothing about this connection.
    if ((await this.#send('').catch(() => undefined)) === undefined) return true;
    await this.#pause(Math.max(HEARTBEAT_MS, this.#link.timeoutMs));
    return this.#heard;
  }

  /** Through one shard, and so one connection, which keeps messages in order. */
  #send(text: string): Promise<unknown> {
    return this.#link.run(this.#link.shards[0]!, PUBLISH, this.#driver.database, [text]);
  }

  #receive(text: string): void {
    this.#heard = true;
    try {
      if (text) this.#listeners.deliver(...(JSON.parse(text) as [string, string]));
    } catch {
      // Not a message of ours.
    }
  }

  #pause(ms: number): Promise<void> {
    return sleep(ms, undefined, { ref: false, signal: this.#closing.signal });
  }

  #disconnect(): void {
    this.#connection?.close();
    this.#connection = undefined;
  }
}
