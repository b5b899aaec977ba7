import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Subscription } from '../contract.js';
import { Listeners } from '../listeners.js';
import { warn } from '../warning.js';
import type { Driver, Duplicate, Listening } from './client.js';
import type { Link } from './link.js';
import { PIECE_BYTES, SMALL_BYTES } from './lua/bulk.js';

const HEARTBEAT_MS = 2000;
const RETRY_MS = 200;
const CONNECT_TIMEOUT_MS = 10_000;
const MAX_CHANNELS_PER_COMMAND = 1000;
const MAX_UNSENT_BYTES = 64 * 2 ** 20;

/** Messages for one channel that travel together. It takes more until it is on its way. */
interface Parcel {
  messages: string[];
  bytes: number;
  open: boolean;
  sent: Promise<unknown>;
}

interface Connection {
  readonly duplicate: Duplicate;
  readonly listening: Listening;
  /** What the name of each channel starts with in Redis. */
  readonly prefix: string;
  readonly subscribed: Set<string>;
  /** Channels that may need subscribing or unsubscribing. */
  readonly changed: Set<string>;
  updating: boolean;
}

/** Messages between instances. Each channel is one in Redis, heard over a connection of our own. */
export class Bus {
  readonly #link: Link;
  readonly #driver: Driver;
  readonly #listeners = new Listeners();
  readonly #closing = new AbortController();
  readonly #heartbeat = `heartbeat:${randomUUID()}`;
  #connection: Connection | undefined;
  /** Settles the `ready` of the subscriptions that Redis has yet to confirm. */
  #unconfirmed: { ready: Promise<void>; settle: () => void } | undefined;
  /** The newest of each channel that has any unsent. */
  readonly #parcels = new Map<string, Parcel>();
  #unsentBytes = 0;
  #started = false;
  #heard = false;
  #warned = false;

  constructor(link: Link, driver: Driver) {
    this.#link = link;
    this.#driver = driver;
  }

  async publish(channel: string, message: string): Promise<void> {
    // As JSON, which unlike UTF-8 keeps a lone surrogate.
    const text = JSON.stringify(message);
    const bytes = Buffer.byteLength(text);
    if (bytes > SMALL_BYTES && this.#unsentBytes > MAX_UNSENT_BYTES) {
      throw this.#link.servers.full('too many large messages are waiting to be sent');
    }
    const newest = this.#parcels.get(channel);
    const fits = newest?.open && newest.bytes + bytes <= PIECE_BYTES;
    const parcel = fits ? newest : this.#parcelAfter(newest, channel);
    parcel.messages.push(text);
    parcel.bytes += bytes;
    this.#unsentBytes += bytes;
    await parcel.sent;
  }

  subscribe(channel: string, listener: (message: string) => void): Subscription {
    if (this.#closing.signal.aborted) return { ready: Promise.resolve(), cancel() {} };
    const remove = this.#listeners.add(channel, listener);
    const ready = this.#nextConfirmation();
    this.#reconsider(channel);
    // It rejects only when it is closed.
    if (!this.#started) this.#stayConnected().catch(() => {});
    this.#started = true;
    return {
      ready,
      cancel: () => {
        remove();
        this.#reconsider(channel);
      },
    };
  }

  close(): void {
    this.#closing.abort();
    this.#disconnect();
  }

  /** Each channel sends one parcel at a time, so that one which is sent again keeps its place. */
  #parcelAfter(earlier: Parcel | undefined, channel: string): Parcel {
    const link = this.#link;
    const send = async () => {
      await earlier?.sent.catch(() => {});
      // Otherwise each parcel would keep all those before it in memory.
      earlier = undefined;
      parcel.open = false;
      const { messages, bytes } = parcel;
      try {
        await link.run(link.shards[0]!, 'publish', [], [channel, messages.length], messages);
      } finally {
        this.#unsentBytes -= bytes;
        if (this.#parcels.get(channel) === parcel) this.#parcels.delete(channel);
      }
    };
    const parcel: Parcel = { messages: [], bytes: 0, open: true, sent: send() };
    this.#parcels.set(channel, parcel);
    return parcel;
  }

  #nextConfirmation(): Promise<void> {
    if (this.#unconfirmed) return this.#unconfirmed.ready;
    let settle = () => {};
    const ready = new Promise<void>((resolve) => {
      const timer = setTimeout(resolve, this.#link.timeoutMs).unref();
      settle = () => resolve(clearTimeout(timer));
    });
    this.#unconfirmed = { ready, settle };
    return ready;
  }

  #reconsider(channel: string): void {
    const connection = this.#connection;
    if (!connection) return;
    connection.changed.add(channel);
    if (connection.updating) return;
    connection.updating = true;
    setImmediate(() => void this.#update(connection));
  }

  /** One command at a time: node-redis loses a subscription made while its end is under way. */
  async #update(connection: Connection): Promise<void> {
    const { listening, prefix, subscribed, changed } = connection;
    const wanted = (channel: string) => channel === this.#heartbeat || this.#listeners.has(channel);
    while (changed.size > 0 && this.#connection === connection) {
      const confirming = this.#unconfirmed;
      this.#unconfirmed = undefined;
      const channels = [...changed];
      changed.clear();
      try {
        while (channels.length > 0) {
          const some = channels.splice(0, MAX_CHANNELS_PER_COMMAND);
          const added = some.filter((each) => wanted(each) && !subscribed.has(each));
          const ended = some.filter((each) => !wanted(each) && subscribed.delete(each));
          if (added.length > 0) await listening.subscribe(added.map((each) => prefix + each));
          for (const channel of added) subscribed.add(channel);
          if (ended.length > 0) await listening.unsubscribe(ended.map((each) => prefix + each));
        }
      } catch (error) {
        if (this.#connection === connection) this.#fail(error);
      }
      confirming?.settle();
    }
    connection.updating = false;
  }

  /**
   * The clients resubscribe by themselves after most outages. Listening for a heartbeat covers the
   * rest: a client set not to reconnect, a silently dropped connection, a node that has left.
   */
  async #stayConnected(): Promise<never> {
    for (;;) {
      // Asking for the channels' prefix again is cheap, and opening another connection is not.
      if (await this.#connect()) while (await this.#stillHears());
      else await this.#pause(RETRY_MS);
      this.#disconnect();
    }
  }

  async #connect(): Promise<boolean> {
    const link = this.#link;
    const named = await link.run<Buffer>(link.shards[0]!, 'channelPrefix', []).catch(() => {});
    this.#closing.signal.throwIfAborted();
    if (!named) return false;
    const prefix = named.toString();
    const duplicate = this.#driver.duplicate();
    const connection: Connection = {
      duplicate,
      listening: duplicate.listen((name, text) => this.#receive(name.slice(prefix.length), text)),
      prefix,
      subscribed: new Set(),
      changed: new Set([this.#heartbeat, ...this.#listeners.channels()]),
      updating: true,
    };
    this.#connection = connection;
    await Promise.race([this.#update(connection), this.#pause(CONNECT_TIMEOUT_MS)]);
    return true;
  }

  /** Any message will do, so a busy instance sends itself no heartbeats. */
  async #stillHears(): Promise<boolean> {
    this.#heard = false;
    await this.#pause(HEARTBEAT_MS);
    if (!this.#connection) return false;
    if (this.#heard) return true;
    try {
      await this.publish(this.#heartbeat, '');
    } catch {
      // With Redis itself away, silence says nothing about this connection.
      return true;
    }
    await this.#pause(Math.max(HEARTBEAT_MS, this.#link.timeoutMs));
    return this.#heard;
  }

  #receive(channel: string, text: string): void {
    this.#heard = true;
    try {
      this.#listeners.deliver(channel, JSON.parse(text) as string);
    } catch {
      // Not a message of ours.
    }
  }

  #fail(error: unknown): void {
    if (!this.#warned) {
      warn('subscribe_failed', `This instance cannot hear the others yet: ${String(error)}`);
    }
    this.#warned = true;
    this.#disconnect();
  }

  #pause(ms: number): Promise<void> {
    return sleep(ms, undefined, { ref: false, signal: this.#closing.signal });
  }

  #disconnect(): void {
    this.#connection?.duplicate.close();
    this.#connection = undefined;
    this.#unconfirmed?.settle();
    this.#unconfirmed = undefined;
  }
}
