/** Changing either of these, or how a shard is chosen, leaves all stored data behind. */
const FORMAT_VERSION = 'v2';
const CLUSTER_SHARDS = 256;
const SLOTS = 16_384;

/** The keys under one hash tag, and so on one server. An owner's state is all in one shard. */
export interface Shard {
  /**
   * Starts each key, and is never a key itself: a probe deletes it. A Cluster reads only the first
   * braces, so no later text can move a key.
   */
  readonly root: string;
  readonly slot: number;
}

/** On a Cluster, one shard in each run of 64 slots, so that a node's part follows its slots. */
export function shardsFor(prefix: string, isCluster: boolean): Shard[] {
  const count = isCluster ? CLUSTER_SHARDS : 1;
  const shards: Shard[] = [];
  for (let tag = 0, found = 0; found < count; tag++) {
    const shard = shardAt(`${prefix}${FORMAT_VERSION}:{${tag}}:`);
    const run = Math.floor((shard.slot * count) / SLOTS);
    if (!shards[run]) found += 1;
    shards[run] ??= shard;
  }
  return shards;
}

/** The shard of any key with a hash tag. The slot is the tag's CRC16, as Redis Cluster specifies. */
export function shardAt(key: string): Shard {
  const [root, tag] = /^.*?\{(.*?)\}:/s.exec(key)!;
  let crc = 0;
  for (const byte of Buffer.from(tag!)) {
    crc ^= byte << 8;
    for (let bit = 0; bit < 8; bit++) crc = ((crc << 1) ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
  }
  return { root, slot: crc % SLOTS };
}

/** FNV-1a over the name's UTF-16 code units, folded in half to mix its low bits. */
export function hashOf(owner: string): number {
  let hash = 0x811c9dc5;
  for (let at = 0; at < owner.length; at++) {
    hash = Math.imul(hash ^ owner.charCodeAt(at), 0x01000193);
  }
  return (hash ^ (hash >>> 16)) >>> 0;
}
