import { createHash } from 'node:crypto';

export interface Script {
  source: string;
  /** Absent from a script that is sent whole each time. */
  sha?: string;
}

/**
 * Frames the body of a Lua function. The body sees `now`, by Redis's clock; `root`, which starts
 * each key of the shard; `shares`, the key that lists the shard's shares; and its `input`.
 *
 * The reply is `[now, result]`, or just `[now]` from a script that arrived past its deadline, as
 * one does that a client has queued or Redis has left unread. Such a script changes nothing.
 */
export function script(body: string): Script {
  const source = `
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if now > tonumber(ARGV[1]) then return { now } end

local root, shares, input = KEYS[1], KEYS[2], cjson.decode(ARGV[2])

local function keepUntil(key, instant)
  if call('PEXPIRETIME', key) < instant then call('PEXPIREAT', key, instant) end
end

local function run()
${body}
end
return { now, run() or 0 }`;
  return { source, sha: createHash('sha1').update(source).digest('hex') };
}

/** How many entries one script may remove, since Redis serves nobody else while it runs. */
export const MAX_REMOVALS = 1000;

/** A hundred years. Lua's JSON keeps 14 digits, so a later instant would be rounded. */
const MAX_TTL_MS = 100 * 365 * 86_400_000;

/** Redis takes only whole, positive times to live. */
export function wholeTtl(ttlMs: number): number {
  return Math.min(Math.max(Math.ceil(ttlMs), 1), MAX_TTL_MS);
}
