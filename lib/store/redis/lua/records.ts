/** A record is one string, laid out as `../encoding.ts` says. */
export const RECORDS = `
local function holds(when, record)
  if not when then return true end
  if when == 'absent' then return not record end
  if not record or when == 'present' then return record end
  local found = record:find(when, 1, true)
  return found and found < record:find('\\n\\n', 1, true)
end

local function readFields(record, fields)
  local textEnd = record:find('\\n\\n', 1, true)
  local at = textEnd + 2
  for name, value in record:sub(1, textEnd):gmatch('\\n([^\\t]*)\\t([^\\n]*)') do
    local length = value:byte() == 98 and tonumber(value:sub(2)) or 0
    fields[name], at = { value, record:sub(at, at + length - 1) }, at + length
  end
end

local function merged(current, sent, merge)
  local fields = {}
  if current and not merge.replace then readFields(current, fields) end
  for _, name in ipairs(merge.remove) do fields[name] = nil end
  readFields(sent, fields)
  for name, amount in pairs(merge.add) do
    fields[name] = { format('%.17g', (fields[name] and tonumber(fields[name][1]) or 0) + amount), '' }
  end
  local lines, bytes = { sent:match('^[^\\n]*') }, {}
  for name, field in pairs(fields) do
    lines[#lines + 1], bytes[#bytes + 1] = name .. '\\t' .. field[1], field[2]
  end
  return table.concat(lines, '\\n') .. '\\n\\n' .. table.concat(bytes)
end

function ops.read(k)
  local record = call('GET', KEYS[k])
  return record and { outgoing(record) }
end

-- Keys: the record, and its session's index if it has one. The record may be as long as "room",
-- and in place of a pinned one, longer by that one's length and "credit".
function ops.write(k, v, when, ttlMs, room, credit, inSession, maxPerSession, merge)
  local key, record, shown = KEYS[k], ARGV[v], ''
  if when == 'absent' and not merge and #record <= room then
    local current = call('SET', key, record, 'NX', 'GET', 'PX', ttlMs)
    -- A client that reconnects may send a command again, which then finds its own record.
    if current and current ~= record then return { 'unmet', outgoing(current) } end
  else
    local current = call('GET', key)
    if not holds(when, current) then
      return current and { 'unmet', outgoing(current) } or { 'unmet' }
    end
    if current then
      -- The index of the session that created it has not been declared.
      local origin = originOf(current)
      if origin ~= originOf(record) then return { 'origin', origin } end
      if markOf(current) == 'P' then room = room + #current + credit end
    end
    if merge then record = merged(current, record, merge) end
    if #record > room then return { 'full' } end
    if merge then shown = outgoing(record) end
    call('SET', key, record, 'PX', ttlMs)
  end

  if inSession then enlist(KEYS[k + 1], key, ttlMs) end
  local crowded = inSession and maxPerSession and call('ZCARD', KEYS[k + 1]) > maxPerSession
  if not (merge or crowded) then return stamp end
  return { crowded and 'crowded' or 'written', shown, stamp }
end

function ops.delete(k, _, when)
  local record = call('GET', KEYS[k])
  if not (record and holds(when, record)) then return 0 end
  call('UNLINK', KEYS[k])
  return { stamp, originOf(record) }
end
`;
