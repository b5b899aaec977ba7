/**
 * A counter is a string of four doubles: the end of its window, the stamp that opened it, what has
 * been spent, and how many calls it has refused. Only its first charge in a window touches the
 * indexes, which score counters by the ends of their windows. Uses `ITEMS`.
 */
export const COUNTERS = `
local function windowOf(key, windowMs)
  local stored = key and call('GET', key)
  if stored then
    local resetAt, id, count, refusals = struct.unpack('<dddd', stored)
    if resetAt > now then return resetAt, id, count, refusals end
  end
  return now + windowMs, 0, 0, 0
end

local function setWindow(key, resetAt, id, count, refusals)
  local packed = struct.pack('<dddd', resetAt, id, count, refusals)
  if id == stamp then call('SET', key, packed, 'PXAT', whole(resetAt))
  else call('SETRANGE', key, '0', packed) end
end

local function enter(index, key, resetAt)
  call('ZADD', index, whole(resetAt), nameIn(key))
  keepUntil(index, resetAt)
end

local rooms = {}
local function roomIn(index, maxCounters)
  if not rooms[index] then
    shrink('ZREMRANGEBYSCORE', index, '-inf', whole(now))
    rooms[index] = maxCounters - call('ZCARD', index)
  end
  return rooms[index]
end

local function openWindow(index, key, resetAt)
  rooms[index] = rooms[index] - 1
  enter(index, key, resetAt)
  return stamp
end

-- Keys: the counter's index and the counter, the same two of its ceiling if it has one, and its
-- session's index if it has one. Gives 0 if there is no room.
function ops.charge(k, _, cost, limit, windowMs, ceilingLimit, inSession, maxCounters)
  onlyOnce()
  local index, counter = KEYS[k], KEYS[k + 1]
  local ceilingIndex, ceiling = ceilingLimit and KEYS[k + 2], ceilingLimit and KEYS[k + 3]
  local resetAt, id, count, refusals = windowOf(counter, windowMs)
  local ceilingResetAt, ceilingId, total = windowOf(ceiling, windowMs)
  local overCeiling = ceiling and total + cost > ceilingLimit

  if not overCeiling and count + cost > limit then
    if id > 0 then setWindow(counter, resetAt, id, count, refusals + 1) end
  elseif not overCeiling and cost > 0 then
    local opensCeiling = ceiling and ceilingId == 0
    local needed = opensCeiling and ceilingIndex == index and 2 or 1
    local fits = id > 0 or roomIn(index, maxCounters) >= needed
    -- Others can fill the counters' room, and that must not stop a quota from counting.
    if not fits and (not ceiling or ceilingIndex == index) then
      -- The instance counts this call by itself, but a ceiling that is held here must still see it.
      if ceilingId > 0 then setWindow(ceiling, ceilingResetAt, ceilingId, total + cost, 0) end
      return 0
    end
    if opensCeiling and roomIn(ceilingIndex, maxCounters) < 1 then return 0 end

    if fits and id == 0 then
      id = openWindow(index, counter, resetAt)
      if inSession then
        local members = KEYS[k + (ceiling and 4 or 2)]
        shrink('ZREMRANGEBYSCORE', members, '-inf', whole(now))
        enter(members, counter, resetAt)
      end
    end
    if fits then setWindow(counter, resetAt, id, count + cost, refusals) end
    if opensCeiling then ceilingId = openWindow(ceilingIndex, ceiling, ceilingResetAt) end
    if ceiling then
      total = total + cost
      setWindow(ceiling, ceilingResetAt, ceilingId, total, 0)
    end
  end
  return struct.pack('<dddddddd',
    count + cost, refusals, resetAt - now, total, ceilingResetAt - now, overCeiling and 1 or 0, id, ceilingId)
end

-- Keys: a mark, and then those of a charge. The mark keeps the total, so that only what that has
-- grown by is charged, however often this is run.
function ops.chargeUpTo(k, v, total, limit, windowMs, ...)
  local cost = math.max(total - (call('GET', KEYS[k]) or 0), 0)
  local tally = ops.charge(k + 1, v, cost, limit, windowMs, ...)
  if cost > 0 and tally ~= 0 then call('SET', KEYS[k], whole(total), 'PX', whole(windowMs)) end
  return tally
end

-- Keys: the counter, and each index that may list it.
function ops.dropCounter(k, _, indexCount)
  call('DEL', KEYS[k])
  for at = k + 1, k + indexCount do
    shrink('ZREM', KEYS[at], nameIn(KEYS[k]))
    rooms[KEYS[at]] = nil
  end
end

function ops.refund(k, _, indexCount, chargedId, amount)
  onlyOnce()
  local resetAt, id, count, refusals = windowOf(KEYS[k], 0)
  if id ~= chargedId then return end
  if count > amount then setWindow(KEYS[k], resetAt, id, count - amount, refusals)
  else ops.dropCounter(k, nil, indexCount) end
end

-- Gives the next cursor, and the names on this page that start with the text.
function ops.scanCounters(k, _, cursor, start)
  local page, names = call('ZSCAN', KEYS[k], cursor, 'COUNT', 1000), {}
  for at = 1, #page[2], 2 do
    if page[2][at]:sub(1, #start) == start then names[#names + 1] = page[2][at] end
  end
  return { page[1], names }
end

function ops.countCounters(k) return call('ZCOUNT', KEYS[k], whole(now + 1), 'inf') end
`;
