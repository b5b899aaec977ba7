import { createHash } from 'node:crypto';
import { BULK, REPLIES, SMALL_BYTES } from './bulk.js';
import { COUNTERS } from './counters.js';
import { ITEMS, REMOVAL } from './items.js';
import { LEDGER } from './ledger.js';
import { LOGS } from './logs.js';
import { RECORDS } from './records.js';

/** For this long after it was first sent, a script that Redis has turned away is sent again. */
export const RESEND_MS = 5000;

export interface Script {
  source: string;
  sha: string;
}

/**
 * Frames the body of a Lua function. The body sees Redis's clock as `now` and as `micros`, and has
 * its own arguments from `ARGV[2]` on.
 *
 * The reply is `[now, result]`, or just `[now]` from a script that arrived past its deadline, as
 * one does that a client has queued or Redis has left unread. Such a script changes nothing.
 */
export function script(body: string): Script {
  const source = `
local call, format = redis.call, string.format
local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)
if now > tonumber(ARGV[1]) then return { now } end

local function run()
${body}
end
return { now, run() or 0 }`;
  return { source, sha: createHash('sha1').update(source).digest('hex') };
}

/** Lua makes its functions anew for each call, so a batch makes only those that it will use. */
function whenWanted(code: string): string {
  const names = Array.from(code.matchAll(/^function ops\.(\w+)/gm), ([, name]) => name);
  return `if wanted.transfer or wanted.withLargeReply or wanted.${names.join(' or wanted.')} then${code}end\n`;
}

/**
 * Runs a batch of operations on one shard, whose root is `KEYS[1]`. Each is a function in `ops`,
 * and is given `k`, the index of its first key, `v`, that of its first value, and its parameters.
 * `stamp` is the clock in microseconds, and differs for each, so it orders an item's changes.
 */
export const BATCH = script(`
local KEYS, ARGV, root, ops, stamp = KEYS, ARGV, KEYS[1], {}, micros

-- Redis is slow to turn a Lua number into an argument.
local function whole(number) return format('%d', number) end

local horizons = {}
local function keepUntil(key, instant)
  if (horizons[key] or call('PEXPIRETIME', key)) >= instant then return end
  call('PEXPIREAT', key, whole(instant))
  horizons[key] = instant
end

-- A key that loses its last member loses its expiry too.
local function shrink(command, key, ...)
  horizons[key] = nil
  return call(command, key, ...)
end

-- A client that reconnects may send a command again. What must not happen twice calls this first.
-- The last key marks the command as run, until the last deadline that it can be given. A Redis
-- that is full cannot mark it, and then runs it unguarded.
local isFirstRun
local function onlyOnce()
  if isFirstRun == nil then
    isFirstRun = redis.pcall('SET', KEYS[#KEYS], '', 'NX', 'PXAT', whole(ARGV[1] + ${RESEND_MS + 1}))
  end
  if not isFirstRun then error('the connection broke before its answer arrived', 0) end
end

-- Only Redis sees the root as the client's own keyPrefix leaves it. It keeps keys apart by
-- database, but not channels.
function ops.channelPrefix() return root:match('^(.*){') .. ARGV[2] .. ':' end

local channelPrefix
local function publish(channel, message)
  channelPrefix = channelPrefix or ops.channelPrefix()
  return redis.pcall('PUBLISH', channelPrefix .. channel, message)
end

function ops.publish(_, v, channel, count)
  onlyOnce()
  for at = v, v + count - 1 do
    local sent = publish(channel, ARGV[at])
    if type(sent) == 'table' then error(sent) end
  end
end
${REPLIES}${ITEMS}
function ops.announce(k, v) publish(nameIn(KEYS[k]), ARGV[v]) end

local batch, wanted, results, failures = cjson.decode(ARGV[3]), {}, {}, {}
for at = 1, #batch do wanted[batch[at][1]] = true end
${[RECORDS, COUNTERS, LOGS + REMOVAL, LEDGER, BULK].map(whenWanted).join('')}
-- The deadline, the database and the batch come before the first value.
local k, v, done = 2, 4, 0
for at = 1, #batch do
  local name, times, keyCount, valueCount, parameters = unpack(batch[at])
  for _ = 1, times do
    stamp, allowance, transfer = stamp + 1, ${SMALL_BYTES}, nil
    local ok, result = pcall(ops[name], k, v, unpack(parameters))
    if not ok then failures[#failures + 1] = { done, type(result) == 'table' and result.err or result } end
    k, v, done = k + keyCount, v + valueCount, done + 1
    results[done] = ok and result or 0
  end
end
return { results, failures }`);
