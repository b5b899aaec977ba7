/** A record is one string, laid out as `../encoding.ts` says. Uses `ITEMS` and `REPLIES`. */
export const RECORDS = `
local function holds(when, record)
  if not when then return true end
  if when == 'absent' then return not record end
  if not record or when == 'present' then return record end
  local found = record:find(when, 1, true)
  return found and found < record:find('\\n\\n', 1, true)
end

-- Appends to "parts" what lies between the two positions of the text, apart from the spans.
local function copyExcept(parts, text, from, to, spans)
  table.sort(spans, function(one, other) return one[1] + one[2] < other[1] + other[2] end)
  for _, span in ipairs(spans) do
    parts[#parts + 1], from = text:sub(from, span[1] - 1), span[2] + 1
  end
  parts[#parts + 1] = text:sub(from, to)
end

-- Looks only at the fields that change, so a record of many costs little more than one of few.
local function merged(current, sent, merge)
  current = current or '\\n\\n'
  local textEnd, sentEnd = current:find('\\n\\n', 1, true), sent:find('\\n\\n', 1, true)
  local lines, bytes = {}, {}
  local function takeOut(name)
    local from, tab = current:find('\\n' .. name .. '\\t', 1, true)
    if not from or from > textEnd then return nil end
    local to = current:find('\\n', tab, true)
    local value = current:sub(tab + 1, to - 1)
    lines[#lines + 1] = { from + 1, to }
    if value:sub(1, 1) == 'b' then
      local at = textEnd + 2
      for length in current:sub(1, from):gmatch('\\tb(%d+)') do at = at + length end
      bytes[#bytes + 1] = { at, at + value:sub(2) - 1 }
    end
    return tonumber(value)
  end

  local parts = { sent:sub(1, sentEnd) }
  for _, name in ipairs(merge.remove) do takeOut(name) end
  for name, amount in pairs(merge.add) do
    parts[#parts + 1] = name .. format('\\t%.17g\\n', (takeOut(name) or 0) + amount)
  end
  copyExcept(parts, current, current:find('\\n', 1, true) + 1, textEnd, lines)
  parts[#parts + 1] = sent:sub(sentEnd + 1)
  copyExcept(parts, current, textEnd + 2, #current, bytes)
  return table.concat(parts)
end

function ops.read(k)
  local record = call('GET', KEYS[k])
  return record and { outgoing(record) }
end

-- Keys: the record, and its session's index if it has one. Values: the record, and the line that
-- must be there if "when" is 'line'. Given "room", the record may be only that long, or in place
-- of a pinned one, longer by that one's length and "credit".
function ops.write(k, v, when, ttlMs, inSession, maxPerSession, merge, room, credit)
  local key, record, shown = KEYS[k], ARGV[v], ''
  -- A write that is sent again finds its own record, and succeeds. A merge cannot tell.
  if merge then onlyOnce() end
  if when == 'absent' and not room then
    local current = call('SET', key, record, 'NX', 'GET', 'PX', ttlMs)
    if current and current ~= record then return { 'unmet', outgoing(current) } end
  else
    local current = call('GET', key)
    if current ~= record and not holds(when == 'line' and ARGV[v + 1] or when, current) then
      return current and { 'unmet', outgoing(current) } or { 'unmet' }
    end
    if current then
      -- The index of the session that created it has not been declared.
      local origin = originOf(current)
      if origin ~= originOf(record) then return { 'other-origin', origin } end
      if room and markOf(current) == 'P' then room = room + #current + credit end
    end
    if merge then record = merged(current, record, merge) end
    if room and #record > room then return { 'full' } end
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
