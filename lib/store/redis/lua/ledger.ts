/** How many entries one operation may remove, since Redis serves nobody else while it runs. */
const MAX_REMOVALS = 500;
const OWNERS_PER_LOOK = 16;

/**
 * The accounts of one share: `../../memory/share.ts`, in Redis's structures and for many entries
 * at once. An entry is one line of text, laid out as `../ledger.ts` says, so that the sorted set
 * of all lines holds each owner's together, oldest first.
 */
export const LEDGER = `
local function openLedger(k)
  local entries, expiries, queue, totals = KEYS[k], KEYS[k + 1], KEYS[k + 2], KEYS[k + 3]
  local rankings = { p = KEYS[k + 4], o = KEYS[k + 5] }
  local stored = call('HMGET', totals, 'p', 'o', 'P', 'bytes')
  local sums = {}
  for at, name in ipairs({ 'p', 'o', 'P', 'bytes' }) do sums[name] = tonumber(stored[at]) or 0 end
  local ledger, gains, turns = { sums = sums }, {}, {}

  local function reset()
    for name in pairs(sums) do sums[name] = 0 end
    call('UNLINK', unpack(KEYS, k, k + 5))
  end
  -- Where Redis has evicted a part of the accounts, they begin again.
  local expected = 4 + math.min(sums.p, 1) + math.min(sums.o, 1)
  if call('EXISTS', unpack(KEYS, k, k + 5)) ~= expected then reset() end

  local function count(line, sign)
    local owner, turn, weight, bytes = line:match('^([^\\t]*)\\t(%d+)\\t(%d+)\\t(%d+)')
    local kind, gain = owner:sub(1, 1), sign * weight
    sums[kind], sums.bytes = sums[kind] + gain, sums.bytes + sign * bytes
    if kind == 'P' then return end
    gains[owner] = (gains[owner] or 0) + gain
    if sign > 0 then turns[owner] = turn end
  end

  -- A score's whole part is the weight. Its fraction ranks equals, least recently written first.
  local function rank()
    for owner, gain in pairs(gains) do
      local ranking = rankings[owner:sub(1, 1)]
      local score = (tonumber(call('ZSCORE', ranking, owner)) or 0) + gain
      if turns[owner] then score = math.floor(score) + 0.75 - turns[owner] % 2 ^ 46 / 2 ^ 47 end
      if score < 1 then call('ZREM', ranking, owner) else call('ZADD', ranking, score, owner) end
    end
    gains, turns = {}, {}
  end

  local function strike(ids, lines)
    if #ids == 0 then return end
    call('HDEL', entries, unpack(ids))
    call('ZREM', expiries, unpack(ids))
    if #lines > 0 then call('ZREM', queue, unpack(lines)) end
  end

  -- Each change is four values: the id, the stamp, and the expiry and line of one that still exists.
  function ledger.enter(v, changes)
    if changes == 0 then return end
    local ids, gone, replaced, byId, byExpiry, inOrder = {}, {}, {}, {}, {}, {}
    for at = 1, changes do ids[at] = ARGV[v + 4 * at - 4] end
    for at, old in ipairs(call('HMGET', entries, unpack(ids))) do
      local id, turn, expiresAt, line = unpack(ARGV, v + 4 * at - 4, v + 4 * at - 1)
      -- Another instance may have reported a later change already.
      if not old or old:match('\\t(%d+)') <= turn then
        if old then
          count(old, -1)
          replaced[#replaced + 1] = old
          if line == '' then gone[#gone + 1] = id end
        end
        if line ~= '' then
          count(line, 1)
          local to = #byId
          byId[to + 1], byId[to + 2] = id, line
          byExpiry[to + 1], byExpiry[to + 2] = expiresAt, id
          inOrder[to + 1], inOrder[to + 2] = '0', line
        end
      end
    end
    if #replaced > 0 then call('ZREM', queue, unpack(replaced)) end
    strike(gone, {})
    if #byId == 0 then return end
    call('HSET', entries, unpack(byId))
    call('ZADD', expiries, unpack(byExpiry))
    call('ZADD', queue, unpack(inOrder))
  end

  -- Strikes out entries that expire by that instant, and gives their ids.
  function ledger.reclaim(instant)
    local ids = call('ZRANGE', expiries, '-inf', instant, 'BYSCORE', 'LIMIT', 0, ${MAX_REMOVALS})
    local lines = {}
    for _, line in ipairs(#ids > 0 and call('HMGET', entries, unpack(ids)) or ids) do
      if line then
        count(line, -1)
        lines[#lines + 1] = line
      end
    end
    strike(ids, lines)
    return ids
  end

  -- Gives a function that finds the heaviest owner of that kind, from one look at the ranking. That
  -- function gives false once an owner that it has not seen could be heavier.
  local function watchHeaviest(kind)
    local top = call('ZRANGE', rankings[kind], 0, ${OWNERS_PER_LOOK - 1}, 'REV', 'WITHSCORES')
    for at = 2, #top, 2 do top[at] = tonumber(top[at]) end
    local unseen = top[${2 * OWNERS_PER_LOOK}] or 0
    return function()
      local owner, most = nil, 0
      for at = 1, #top, 2 do
        local score = top[at + 1] + (gains[top[at]] or 0)
        if score >= 1 and score > most then owner, most = top[at], score end
      end
      if most < unseen then return false end
      return math.floor(most), owner
    end
  end

  -- Gives a function that takes an owner's oldest line that it has not yet taken.
  local function takerOfOldest()
    local taken, ahead = {}, {}
    return function(owner)
      local at = taken[owner] or 0
      if not (ahead[owner] and ahead[owner][1]) then
        local from, to = '[' .. owner .. '\\t', '(' .. owner .. '\\n'
        ahead[owner] = call('ZRANGE', queue, from, to, 'BYLEX', 'LIMIT', at, 2 * at + 2)
      end
      taken[owner] = at + 1
      return table.remove(ahead[owner], 1)
    end
  end

  -- Strikes out the heaviest owners' oldest entries until the rest fit, and gives their lines.
  function ledger.evict(limit, principalsFirst)
    local ids, victims, takeOldest = {}, {}, takerOfOldest()
    local principals, others
    while sums.p + sums.o > math.max(limit - sums.P, 0) and #victims < ${MAX_REMOVALS} do
      if not principals then
        rank()
        principals, others = watchHeaviest('p'), watchHeaviest('o')
      end
      local kind, weight, owner = 'p', principals()
      -- Owners with no principal cost nothing to invent, so against a principal they weigh as one.
      if weight and sums.o > 0 and (principalsFirst or sums.o >= weight) then
        kind, weight, owner = 'o', others()
      end
      local line = owner and takeOldest(owner)
      if line then
        count(line, -1)
        ids[#ids + 1], victims[#victims + 1] = line:match('\\t(%[.*)'), line
      elseif weight then break
      else principals = nil end
    end
    strike(ids, victims)
    return victims
  end

  -- The keys must agree, so they expire together, with the last entry.
  function ledger.close()
    rank()
    local horizon = call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
    if not horizon then return reset() end
    call('HSET', totals, 'p', whole(sums.p), 'o', whole(sums.o), 'P', whole(sums.P), 'bytes', whole(sums.bytes))
    for at = k, k + 5 do call('PEXPIREAT', KEYS[at], whole(horizon + 1)) end
  end

  return ledger
end

function ops.settle(k, v, changes, limit, principalsFirst)
  -- A Redis that is out of memory lets a script go on once it has begun with a removal, and
  -- eviction must go on then.
  call('DEL', root)
  local ledger = openLedger(k)
  ledger.enter(v, changes)
  local behind = #ledger.reclaim(whole(now)) == ${MAX_REMOVALS}
  local victims = limit and not behind and ledger.evict(limit, principalsFirst) or {}
  ledger.close()
  local sums = ledger.sums
  local more = (behind or #victims >= ${MAX_REMOVALS}) and 1 or 0
  return { victims, more, call('ZCARD', KEYS[k + 1]), sums.bytes, sums.P, sums.p }
end

function ops.listEntries(k, _, from, to, limit)
  return call('ZRANGE', KEYS[k + 2], from, to, 'BYLEX', 'LIMIT', 0, limit)
end
`;
