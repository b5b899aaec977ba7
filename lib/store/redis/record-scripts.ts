import { LEDGER } from './ledger-script.js';
import { MAX_REMOVALS, script } from './script.js';

/** What a record, with its accounts, and each field cost in Redis, apart from their text. */
const BYTES_PER_RECORD = 1000;
const BYTES_PER_FIELD = 8;

/** Finds the record that `input` names, and tests `input.when` against it. */
const CURRENT = `${LEDGER}
local share, id, when = openShare(input.share), input.id, input.when
local record = share.record(id)
local current, hash = share.entry(id), call('HGETALL', record)
if current and (current.expiresAt <= now or #hash == 0) then
  share.remove(id)
  current, hash = nil, {}
end

local fields = {}
for at = 1, #hash, 2 do fields[hash[at]] = hash[at + 1] end

local holds = true
if when == 'absent' then holds = #hash == 0
elseif when == 'present' then holds = #hash > 0
elseif when then holds = fields[when.field] == when.is end
`;

export const READ = script(`return call('HGETALL', root .. input.share .. ':record:' .. input.id)`);

export const DELETE = script(`${CURRENT}
if #hash == 0 or not holds then return 0 end
share.remove(id)
return 1`);

/** Replies with the outcome and the fields, less those that the caller has just sent. */
export const WRITE = script(`${CURRENT}
if not holds then return { 'unmet', hash } end

local changed, sent = {}, {}
if input.replace then fields = {} end
for _, name in ipairs(input.remove) do fields[name] = nil end
for at = 3, #ARGV, 2 do
  fields[ARGV[at]], changed[ARGV[at]], sent[ARGV[at]] = ARGV[at + 1], true, true
end
for name, amount in pairs(input.add) do
  fields[name] = string.format('%.17g', (tonumber(fields[name]) or 0) + amount)
  changed[name], sent[name] = true, nil
end
-- Redis keeps no empty hash.
if not fields.exists then fields.exists, changed.exists = '1', true end

local bytes = ${BYTES_PER_RECORD} + #id
for name, value in pairs(fields) do bytes = bytes + ${BYTES_PER_FIELD} + #name + #value end
local entry = {
  owner = input.owner,
  kind = input.kind,
  session = input.session,
  pinned = input.pinned,
  bytes = bytes,
  weight = input.maxBytes and bytes or 1,
  expiresAt = now + input.ttlMs,
}
if current then entry.session = current.session end
local limit = input.maxBytes or input.maxEntries

local function couldFit()
  local pinned, principals = share.weights()
  if current and current.pinned then pinned = pinned - current.weight end
  local yields = input.principalsFirst and entry.kind == 'others'
  return pinned + (yields and principals or 0) + entry.weight <= limit
end
while not couldFit() do
  if not share.reclaimOne(now) then return { 'full', {} } end
end

if entry.session and input.maxPerSession then
  local members, passed = share.members(entry.session), 0
  while call('ZCARD', members) + (current and 0 or 1) > input.maxPerSession do
    if not share.reclaimOne(now) then
      local earliest = call('ZRANGE', members, passed, passed)[1]
      if not earliest then break end
      if earliest == id or (share.entry(earliest) or {}).pinned then
        passed = passed + 1
      else
        call('ZREM', members, earliest)
        share.remove(earliest)
      end
    end
  end
end

if current then share.detach(id, current) end
-- More than one, so that expired entries leave faster than new ones arrive.
if share.reclaimOne(now) then share.reclaimOne(now) end
while true do
  local pinned, principals, others = share.weights()
  if pinned + principals + others + entry.weight <= limit then break end
  if not (share.reclaimOne(now) or share.evictOne(input.principalsFirst)) then break end
end

local unsent = {}
for name, value in pairs(fields) do
  if changed[name] then call('HSET', record, name, value) end
  if not sent[name] then
    table.insert(unsent, name)
    table.insert(unsent, value)
  end
end
for at = 1, #hash, 2 do
  if not fields[hash[at]] then call('HDEL', record, hash[at]) end
end
call('PEXPIREAT', record, entry.expiresAt)
share.attach(id, entry)
return { 'written', unsent }`);

export const LIST = script(`${LEDGER}
local share, listed = openShare(input.share), {}
local ids = input.owner and call('ZRANGE', share.queue(input.owner), 0, -1)
  or call('ZRANGE', share.expiries, '(' .. now, 'inf', 'BYSCORE', 'LIMIT', 0, input.limit)
for _, id in ipairs(ids) do
  if #listed >= input.limit then break end
  local hash = call('HGETALL', share.record(id))
  if #hash > 0 then table.insert(listed, { id, hash }) end
end
return listed`);

export const USAGE = script(`${LEDGER}
local share = openShare(input.share)
while share.reclaimOne(now) do end
local bytes = tonumber(call('HGET', share.ledger, 'bytes')) or 0
return { call('ZCARD', share.expiries), bytes, removals >= ${MAX_REMOVALS} and 1 or 0 }`);

/** In each share that any instance has written to, whether or not this one has opened it. */
export const DROP_SESSION = script(`${LEDGER}
for _, name in ipairs(call('SMEMBERS', shares)) do
  local share = openShare(name)
  while true do
    if removals >= ${MAX_REMOVALS} then return 1 end
    local id = call('ZPOPMIN', share.members(input))[1]
    if not id then break end
    share.remove(id)
  end
end`);

export const CLEAR = script(`${LEDGER}
for _, name in ipairs(call('SMEMBERS', shares)) do
  local share = openShare(name)
  while share.reclaimOne('inf') do end
  if removals >= ${MAX_REMOVALS} then return 1 end
  call('UNLINK', share.ledger)
  call('SREM', shares, name)
end`);
