import { PAGE_BYTES } from '../../contract.js';
import { BYTES_PER_EVENT, MAX_BURST_BYTES, UNCOUNTED_BYTES } from '../../memory/log-content.js';

/** A writer that has been silent this long is doubted, and after as long again is taken for dead. */
export const LEASE_MS = 5000;
/** An open log outlasts an outage of this length, and what waits to be written is tried as long. */
export const MAX_OUTAGE_MS = 10 * 60_000;
/** A log counts as followed for this long after a read, which a watcher makes every few seconds. */
export const FOLLOWED_MS = 10_000;
/** Events that are being followed are kept past the log's limit for between one and two of these. */
export const BURST_MS = 1000;
/** A message with no news in it. Like any other, it is JSON. */
const WAKE_ONLY = `'""'`;

/**
 * A log is an item, whose second line holds its figures as JSON, and a key for its content: a
 * string of bytes or a list of events. Its version is its epoch. Its name is its channel. Uses `ITEMS`
 * and `REPLIES`. The figures are:
 *
 * - `kind`, `state`, `first`, `last`, `size` and `maxBytes`, as in the contract. One more state,
 *   `removed`, is a mark that keeps the writer from creating the log again.
 * - `followedUntil`: until then, another instance is taken to be reading.
 * - `writer`, `leaseUntil`, and `doubted` once a reader has given a lapsed lease a second period.
 * - `senders`: for a feed, the number and time of each instance's latest piece.
 * - `trimAt` and `trimTo`: when a burst is next trimmed, and up to which cursor.
 * - `keptAt`: when an open log's expiry was last put off.
 */
export const LOGS = `
local function parseLog(item)
  if not item then return nil end
  local headEnd = item:find('\\n', 1, true)
  return cjson.decode(item:sub(headEnd + 1)), item:sub(1, headEnd)
end

local function saveLog(key, head, log, ...) call('SET', key, head .. cjson.encode(log), ...) end

local function empty(content, log, cursor)
  call('UNLINK', content)
  log.first, log.last, log.size = cursor, cursor, 0
end

local function trim(content, log, maxBytes, upTo)
  upTo = math.min(upTo, log.last - 1)
  while log.size > maxBytes and log.first < upTo do
    local likely = math.ceil((log.size - maxBytes) * (log.last - log.first) / log.size)
    local oldest = call('LRANGE', content, 0, math.min(likely, upTo - log.first, 256) - 1)
    if #oldest == 0 then return empty(content, log, log.last) end
    local first = log.first
    for _, event in ipairs(oldest) do
      if log.size <= maxBytes then break end
      log.size, log.first = log.size - #event - ${BYTES_PER_EVENT}, log.first + 1
    end
    call('LTRIM', content, log.first - first, -1)
  end
end

-- Events that are being followed may pass the limit until they have been read: once in each period
-- this trims what was there a period ago. Gives whether the figures have changed.
local function trimToLimit(content, log)
  if log.kind == 'bytes' or log.size <= log.maxBytes then return false end
  local first = log.first
  trim(content, log, log.maxBytes + (log.followedUntil > now and ${MAX_BURST_BYTES} or 0), log.last)
  if now < (log.trimAt or 0) then return log.first > first end
  trim(content, log, log.maxBytes, log.trimTo or 0)
  log.trimAt, log.trimTo = now + ${BURST_MS}, log.last
  return true
end

-- Takes what follows the cursor "from", less any part that an earlier attempt has stored.
local function append(content, log, from, v, count)
  if from > log.last then empty(content, log, from) end
  local known = log.last - from
  if log.kind == 'bytes' then
    if count == 0 or known >= #ARGV[v] then return end
    log.last = call('APPEND', content, known == 0 and ARGV[v] or ARGV[v]:sub(known + 1))
    log.size = log.last
  elseif known < count then
    call('RPUSH', content, unpack(ARGV, v + known, v + count - 1))
    for at = v + known, v + count - 1 do log.size = log.size + #ARGV[at] + ${BYTES_PER_EVENT} end
    log.last = from + count
    trimToLimit(content, log)
  end
end

-- Notes the piece's number, and says whether an earlier attempt has stored it.
local function isRepeat(log, writer, number)
  local latest = log.senders[writer]
  for sender, each in pairs(log.senders) do
    if each[2] < now - ${MAX_OUTAGE_MS} then log.senders[sender] = nil end
  end
  log.senders[writer] = { number, now }
  return latest and latest[1] == number
end

-- A short piece of text travels with its announcement, laid out as ../news.ts says.
local function announcementOf(epoch, log, from, v, count)
  if count == 0 or from < log.first then return ${WAKE_ONLY} end
  local line, size = format('%s %s %d %d %d', epoch, log.state, log.first, from, log.last), 0
  for at = v, v + count - 1 do line, size = line .. format(' %d', #ARGV[at]), size + #ARGV[at] end
  if from + (log.kind == 'bytes' and size or count) ~= log.last then return ${WAKE_ONLY} end
  return cjson.encode(line .. '\\n' .. table.concat(ARGV, '', v, v + count - 1))
end

-- Keys: the log, its content, and its session's index if it has one. Values: the head, the piece's
-- position, and its chunks. Creates the log if it is missing, so that a writer restores what a
-- failover has lost. Gives 0 if it has been removed.
function ops.writeLog(k, v, kind, writer, maxBytes, ttlMs, inSession, newState, skipped, count, isShortText)
  local key, content, isFeed = KEYS[k], KEYS[k + 1], kind == 'feed'
  local position, chunks = tonumber(ARGV[v + 1]), v + 2
  local log, head = parseLog(call('GET', key))
  -- A feed is joined whoever created it. Any other under this name is an earlier one.
  local created = not log or (head ~= ARGV[v] and (log.state == 'removed' or not isFeed))
  if created then
    head = ARGV[v]
    log = { kind = kind, state = 'open', followedUntil = 0, senders = isFeed and {} or nil }
    empty(content, log, 0)
  end
  if log.state == 'removed' then return 0 end
  -- Where Redis has evicted the content alone, new content must not take its place.
  if count > 0 and log.size > 0 and call('EXISTS', content) == 0 then
    empty(content, log, isFeed and log.last or 0)
  end

  -- A content key that this write creates has no expiry yet.
  local last, state, contentHasExpiry = log.last, log.state, log.size > 0 and skipped == 0
  local from = isFeed and last + skipped or position
  if state == 'open' and not (isFeed and isRepeat(log, writer, position)) then
    log.maxBytes = maxBytes
    if newState == 'broken' then
      empty(content, log, 0)
      log.state = 'broken'
    elseif from <= last or skipped > 0 then
      append(content, log, from, chunks, count)
      -- A log that has lost its last event must not read as ended.
      local lostLast = newState == 'ended' and kind == 'events' and log.first > 0 and log.size == 0
      log.state = lostLast and 'broken' or newState
    end
  end

  if not isFeed then log.writer, log.leaseUntil, log.doubted = writer, now + ${LEASE_MS}, nil end
  local hasLiveWriter = not isFeed and log.state == 'open'
  if hasLiveWriter and contentHasExpiry and log.keptAt > now - ${LEASE_MS} then
    saveLog(key, head, log, 'KEEPTTL')
  else
    log.keptAt = hasLiveWriter and now or nil
    if hasLiveWriter then ttlMs = ${MAX_OUTAGE_MS + LEASE_MS} end
    saveLog(key, head, log, 'PX', whole(ttlMs))
    call('PEXPIRE', content, whole(ttlMs))
    if inSession then enlist(KEYS[k + 2], key, ttlMs) end
  end

  local epoch, followed = head:sub(1, 12), log.followedUntil > now
  if created or log.state ~= state or (log.last > last and (followed or isFeed)) then
    local news = followed and isShortText and announcementOf(epoch, log, from, chunks, count)
    publish(nameIn(key), news or ${WAKE_ONLY})
  end
  return format('%d %s %s %d %d %d', stamp, epoch, log.state, log.last, log.size, followed and 1 or 0)
end

-- Trims what is left of a burst. Gives the figures for the ledger, whether more is left, and
-- whether it is a feed in use. A feed that has gone past "last" is left to its latest writer.
function ops.reviewLog(k, _, last)
  local key, content = KEYS[k], KEYS[k + 1]
  local log, head = parseLog(call('GET', key))
  if not log or log.state == 'removed' or (log.kind == 'feed' and log.last ~= last) then return 0 end
  if trimToLimit(content, log) then saveLog(key, head, log, 'KEEPTTL') end
  local more = log.size > log.maxBytes and log.first < log.last - 1
  local inUse = log.kind == 'feed' and log.state == 'open' and log.followedUntil > now
  return { stamp, head:sub(1, 12), log.size, call('PTTL', key), more and 1 or 0, inUse and 1 or 0 }
end

local function pageOf(content, log, from)
  if from == log.last then return {}, from end
  if log.kind == 'bytes' then
    requireAllowance(math.min(log.last - from, ${PAGE_BYTES}))
    local bytes = call('GETRANGE', content, whole(from), whole(from + ${PAGE_BYTES - 1}))
    return { bytes }, from + #bytes
  end
  local likely = math.ceil(${PAGE_BYTES} * (log.last - log.first) / log.size)
  local events = call('LRANGE', content, whole(from - log.first), whole(from - log.first + likely - 1))
  local page, size = {}, 0
  for at, event in ipairs(events) do
    if size + #event + at * ${BYTES_PER_EVENT} > ${PAGE_BYTES} and at > 1 then break end
    page[at], size = event, size + #event
  end
  requireAllowance(size)
  page[1] = page[1] and outgoing(page[1])
  return page, from + #page
end

local function nudge(key, log) publish('writer:' .. log.writer, cjson.encode(nameIn(key))) end

-- Asks the writer to store the rest, if the log was not followed or ends before wantedUpTo.
function ops.readLog(k, _, after, wantedUpTo)
  local key, content = KEYS[k], KEYS[k + 1]
  local log, head = parseLog(call('GET', key))
  if not log or log.state == 'removed' then return 0 end

  local state, changed = log.state, trimToLimit(content, log)
  if state == 'open' and log.writer and (log.followedUntil <= now or wantedUpTo > log.last) then
    nudge(key, log)
  end
  if state == 'open' and log.followedUntil < now + ${FOLLOWED_MS - 2500} then
    log.followedUntil, changed = now + ${FOLLOWED_MS}, true
  end
  -- The lease may have run out because Redis was away, so its writer is given one more period.
  if state == 'open' and log.writer and log.leaseUntil < now then
    if not log.doubted then log.leaseUntil, log.doubted, changed = now + ${LEASE_MS}, true, true
    else state = 'broken' end
  end
  -- A Redis that is out of memory refuses this, and must still serve the read.
  if changed then pcall(saveLog, key, head, log, 'KEEPTTL') end

  local from = math.min(math.max(after or log.last, log.first), log.last)
  local chunks, next = pageOf(content, log, from)
  if next == from and from < log.last then chunks, state = {}, 'broken' end
  return { head:sub(1, 12), state, log.first, log.last, next, chunks }
end

-- Gives false where eviction has only trimmed the log. An open log leaves a marker for its writer.
local function removeLog(key, content, item, evicting)
  local log, head = parseLog(item)
  local hasWriter = log.writer and (log.state == 'open' or log.state == 'removed')
  if evicting and log.state == 'open' and log.kind == 'events' then
    trim(content, log, 0, log.last)
    if log.size > ${UNCOUNTED_BYTES} then empty(content, log, log.last) end
    saveLog(key, head, log, 'KEEPTTL')
    return false
  end
  call('UNLINK', content, key)
  if hasWriter then
    saveLog(key, head, { state = 'removed', writer = log.writer }, 'PX', '${MAX_OUTAGE_MS}')
    nudge(key, log)
  end
  publish(nameIn(key), ${WAKE_ONLY})
  return true
end
`;
