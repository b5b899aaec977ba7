import { MAX_REMOVALS, script } from './script.js';

/** A counter is a plain integer key. Only its first charge in a window touches the indexes. */
const KEYS = `
local counters, sessions, index = root .. 'counter:', root .. 'counters:', root .. 'counters'
`;

/** Takes six values for each charge, and gives five. A count of 0 says that there was no room. */
export const CHARGE = script(`${KEYS}
local past, room, horizon = string.format('(%d', now), nil, nil

local function hasRoom(needed)
  if not room then
    call('ZREMRANGEBYSCORE', index, '-inf', past)
    room = tonumber(ARGV[3]) - call('ZCARD', index)
  end
  if needed > room then return false end
  room = room - needed
  return true
end

local function open(id, session, windowMs)
  -- Redis is slow to turn a Lua number into an argument.
  local resetAt = string.format('%d', now + windowMs)
  call('SET', counters .. id, '1', 'PXAT', resetAt)
  call('ZADD', index, resetAt, id)
  horizon = math.max(horizon or 0, now + windowMs)
  if session then
    local members = sessions .. session
    call('ZREMRANGEBYSCORE', members, '-inf', past)
    call('ZADD', members, resetAt, id)
    keepUntil(members, now + windowMs)
  end
  return 1
end

local function charge(id, session, limit, windowMs, ceilingId, ceilingLimit)
  local counter, ceiling = counters .. id, ceilingId and counters .. ceilingId
  local left, total, ceilingLeft = call('PTTL', counter), 0, windowMs
  local isNew = left < 0
  if isNew then left = windowMs end
  if ceiling then total = tonumber(call('GET', ceiling)) or 0 end
  if total > 0 then ceilingLeft = call('PTTL', ceiling) end
  if ceiling and total >= ceilingLimit then
    return (tonumber(call('GET', counter)) or 0) + 1, left, total, ceilingLeft, 1
  end

  local needed = (isNew and 1 or 0) + (ceiling and total == 0 and 1 or 0)
  if needed > 0 and not hasRoom(needed) then return 0, 0, 0, 0, 0 end
  local count = isNew and open(id, session, windowMs) or call('INCR', counter)
  if ceiling and count <= limit then
    total = total == 0 and open(ceilingId, false, windowMs) or call('INCR', ceiling)
  end
  return count, left, total, ceilingLeft, 0
end

local tallies = {}
for at = 1, #input, 6 do
  local to = #tallies
  tallies[to + 1], tallies[to + 2], tallies[to + 3], tallies[to + 4], tallies[to + 5] =
    charge(unpack(input, at, at + 5))
end
if horizon then keepUntil(index, horizon) end
return tallies`);

export const DROP_SESSION = script(`${KEYS}
local members, removals = sessions .. input.session, 0
for _, id in ipairs(call('ZRANGE', members, 0, -1)) do
  if id:sub(1, #input.idPrefix) == input.idPrefix then
    if removals >= ${MAX_REMOVALS} then return 1 end
    removals = removals + 1
    call('DEL', counters .. id)
    call('ZREM', members, id)
    call('ZREM', index, id)
  end
end`);

export const COUNT = script(`${KEYS} return call('ZCOUNT', index, now, 'inf')`);

/** Leaves the sessions' lists to expire: they only name keys to delete. */
export const CLEAR = script(`${KEYS}
local popped = call('ZPOPMIN', index, ${MAX_REMOVALS})
for at = 1, #popped, 2 do call('DEL', counters .. popped[at]) end
return call('EXISTS', index)`);

export const REFUND = script(`${KEYS}
for _, id in ipairs(input) do
  if call('DECR', counters .. id) < 1 then call('DEL', counters .. id) end
end`);
