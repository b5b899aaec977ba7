/**
 * What records and logs have in common. An item is a string whose first line holds a version of 12
 * characters, a mark (`-` for a record, `P` for a pinned one, `L` for a log) and its origin: the
 * session and tenant that created it. A session's index scores its items by their expiry.
 */
export const ITEMS = `
local function markOf(item) return item:sub(13, 13) end
local function originOf(item) return item:match('^[^\\n]*', 14) end
local function nameOf(key) return key:sub(#root + 1) end

local function enlist(index, key, ttlMs)
  if call('ZADD', index, whole(stamp + ttlMs * 1000), nameOf(key)) == 1 and stamp % 16 == 0 then
    call('ZREMRANGEBYSCORE', index, '-inf', whole(micros))
  end
  keepUntil(index, now + ttlMs + 1)
end
`;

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

-- Keys: the item, a log's content, and the session's index if the terms name a session.
-- Gives 0 if the item is spared, and otherwise the stamp, with its origin if it was there.
function ops.remove(k, _, terms)
  local key = KEYS[k]
  local item = call('GET', key)
  local origin = item and originOf(item)
  local session, tenant = (origin or ''):match('^(.*)\\t(.*)$')
  if terms.session and session ~= terms.session then
    shrink('ZREM', KEYS[k + 2], nameOf(key))
    return item and 0 or { stamp }
  end
  if not item then return { stamp } end

  local evicting = terms.version or terms.sparePinned
  if terms.onlyIfGone or (evicting and markOf(item) == 'P') then return 0 end
  if terms.version and item:sub(1, 12) ~= terms.version then return 0 end
  if terms.tenant and tenant ~= '' and tenant ~= terms.tenant then return 0 end

  if markOf(item) ~= 'L' then call('UNLINK', key)
  elseif not removeLog(key, KEYS[k + 1], item, evicting) then return 0 end
  if terms.session then shrink('ZREM', KEYS[k + 2], nameOf(key)) end
  return { stamp, origin }
end
`;
