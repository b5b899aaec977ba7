/**
 * A counter is a string: the end of its window in 13 digits, then its count. Only its first charge
 * in a window touches the indexes. Each operation's first key is the index of all counters.
 */
export const COUNTERS = `
local function windowOf(key)
  local stored = call('GET', key)
  local resetAt = stored and tonumber(stored:sub(1, 13))
  if not stored or resetAt <= now then return 0 end
  return tonumber(stored:sub(14)), resetAt
end

local function setCount(key, count, resetAt)
  call('SET', key, format('%013d%d', resetAt, count), 'KEEPTTL')
end

local function enter(index, key, resetAt)
  call('ZADD', index, whole(resetAt), nameOf(key))
  keepUntil(index, resetAt)
end

local function openWindow(index, key, resetAt)
  call('SET', key, format('%013d1', resetAt), 'PXAT', whole(resetAt))
  enter(index, key, resetAt)
end

local counterRoom
local function takeRoom(index, needed, maxCounters)
  if not counterRoom then
    shrink('ZREMRANGEBYSCORE', index, '-inf', whole(now))
    counterRoom = maxCounters - call('ZCARD', index)
  end
  if needed > counterRoom then return false end
  counterRoom = counterRoom - needed
  return true
end

-- Further keys: the counter, then its ceiling and its session's index, if it has them.
function ops.charge(k, _, limit, windowMs, ceilingLimit, inSession, maxCounters)
  local index, counter, ceiling = KEYS[k], KEYS[k + 1], ceilingLimit and KEYS[k + 2]
  local count, resetAt = windowOf(counter)
  local total, ceilingResetAt = 0, nil
  if ceiling then total, ceilingResetAt = windowOf(ceiling) end
  count, resetAt, ceilingResetAt = count + 1, resetAt or now + windowMs, ceilingResetAt or now + windowMs
  if ceiling and total >= ceilingLimit then
    return { now, count, resetAt, total, ceilingResetAt, 1 }
  end

  local chargesCeiling = ceiling and count <= limit
  local needed = (count == 1 and 1 or 0) + (chargesCeiling and total == 0 and 1 or 0)
  if needed > 0 and not takeRoom(index, needed, maxCounters) then return 0 end
  if count > 1 then setCount(counter, count, resetAt) else openWindow(index, counter, resetAt) end
  if count == 1 and inSession then
    local members = KEYS[k + (ceiling and 3 or 2)]
    shrink('ZREMRANGEBYSCORE', members, '-inf', whole(now))
    enter(members, counter, resetAt)
  end
  if chargesCeiling then
    total = total + 1
    if total > 1 then setCount(ceiling, total, ceilingResetAt)
    else openWindow(index, ceiling, ceilingResetAt) end
  end
  return { now, count, resetAt, total, ceilingResetAt }
end

function ops.dropCounter(k, _, inSession)
  call('DEL', KEYS[k + 1])
  shrink('ZREM', KEYS[k], nameOf(KEYS[k + 1]))
  if inSession then shrink('ZREM', KEYS[k + 2], nameOf(KEYS[k + 1])) end
  counterRoom = nil
end

function ops.refund(k, _, chargedResetAt)
  local count, resetAt = windowOf(KEYS[k + 1])
  if resetAt ~= chargedResetAt then return end
  if count > 1 then setCount(KEYS[k + 1], count - 1, resetAt) else ops.dropCounter(k) end
end

function ops.listCounters(k, _, limit) return call('ZRANGE', KEYS[k], 0, limit - 1) end

function ops.countCounters(k) return call('ZCOUNT', KEYS[k], whole(now + 1), 'inf') end
`;
