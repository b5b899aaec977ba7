/**
 * What records and logs have in common. An item is a string whose first line holds a version of 12
 * characters, a mark (`-` for a record, `P` for a pinned one, `L` for a log) and its origin: the
 * session and tenant that created it. A session's index scores its items by their expiry.
 */
export const ITEMS = `
local function markOf(item) return item:sub(13, 13) end
local function originOf(item) return item:match('^[^\\n]*', 14) end
local function nameIn(key) return key:sub(#root + 1) end

local function enlist(index, key, ttlMs)
  if call('ZADD', index, whole(stamp + ttlMs * 1000), nameIn(key)) == 1 and stamp % 16 == 0 then
    call('ZREMRANGEBYSCORE', index, '-inf', whole(micros))
  end
  keepUntil(index, now + ttlMs + 1)
end
`;

/** Finding and removing items. Uses `ITEMS`, and `removeLog` from `LOGS`, which must come first. */
export const REMOVAL = `
-- Gives the next cursor, and the keys on this page of the server's that match, from their tags on.
function ops.scan(_, _, cursor, pattern)
  local prefix = root:match('^(.*){')
  local page = call('SCAN', cursor, 'MATCH', prefix:gsub('%p', '\\\\%0') .. pattern, 'COUNT', '1000')
  for at, key in ipairs(page[2]) do page[2][at] = key:sub(#prefix + 1) end
  return page
end

function ops.unlink(k) call('UNLINK', KEYS[k]) end

function ops.members(k)
  return call('ZRANGE', KEYS[k], whole(micros), 'inf', 'BYSCORE')
end

-- Keys: an item, and a session's index. Another item may have taken the name in that session.
function ops.unlist(k, _, ofSession)
  local item = call('GET', KEYS[k])
  if item and originOf(item):match('^(.*)\\t') == ofSession then return end
  shrink('ZREM', KEYS[k + 1], nameIn(KEYS[k]))
end

-- Keys: the item, a log's content, and the session's index if one is named. Value: the version
-- that it must have, or nothing. Gives 0 if the item is spared, and otherwise the stamp, with its
-- origin if it was there.
function ops.remove(k, v, evicting, ofSession, ofTenant)
  local key = KEYS[k]
  local isLog = key:sub(#root + 1, #root + 5) == 'log:['
  local index = ofSession and KEYS[k + (isLog and 2 or 1)]
  local item = call('GET', key)
  local origin = item and originOf(item)
  local session, tenant = (origin or ''):match('^(.*)\\t(.*)$')
  if ofSession and session ~= ofSession then
    shrink('ZREM', index, nameIn(key))
    return item and 0 or { stamp }
  end
  if not item then return { stamp } end

  if evicting and markOf(item) == 'P' then return 0 end
  if ARGV[v] ~= '' and item:sub(1, 12) ~= ARGV[v] then return 0 end
  if ofTenant and tenant ~= '' and tenant ~= ofTenant then return 0 end

  if not isLog then call('UNLINK', key)
  elseif not removeLog(key, KEYS[k + 1], item, evicting) then return 0 end
  if index then shrink('ZREM', index, nameIn(key)) end
  return { stamp, origin }
end
`;
