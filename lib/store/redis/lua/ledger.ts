import { PRINCIPAL_PREFIX } from '../../owner.js';

/** How many entries one operation may remove, since Redis serves nobody else while it runs. */
const MAX_REMOVALS = 500;
const OWNERS_PER_LOOK = 32;
/**
 * The queue and each ranking hold this, so that none is missing for being empty. It is too long for
 * Redis's compact form of a sorted set, in which every change would parse every score.
 */
const NOBODY = '-'.repeat(65);

/**
 * The ledger of one share: `../../memory/share.ts`, in Redis's structures and for many entries at
 * once. An entry is one line of text, laid out as `../ledger.ts` says, so that the sorted set of
 * all lines holds each owner's together, oldest first. Uses only the frame in `script.ts`.
 */
export const LEDGER = `
local function openLedger(k, pinLimits)
  local entries, expiries, queue, totals = KEYS[k], KEYS[k + 1], KEYS[k + 2], KEYS[k + 3]
  local rankings = { p = KEYS[k + 4], o = KEYS[k + 5] }
  local stored = call('HMGET', totals, 'p', 'o', 'P', 'bytes')
  local sums = {}
  for at, name in ipairs({ 'p', 'o', 'P', 'bytes' }) do sums[name] = tonumber(stored[at]) or 0 end
  local ledger, gains, stamps = { sums = sums }, {}, {}

  local function reset()
    for name in pairs(sums) do sums[name] = 0 end
    call('UNLINK', unpack(KEYS, k, k + 5))
  end
  -- Where Redis has evicted a part of the ledger, it begins again.
  if call('EXISTS', unpack(KEYS, k, k + 5)) < 6 then
    reset()
    for _, key in ipairs({ queue, rankings.p, rankings.o }) do call('ZADD', key, '0', '${NOBODY}') end
  end

  -- Gives false for the line of a removal, which counts for nothing.
  local function count(line, sign)
    local owner, written, weight, bytes = line:match('^([^\\t]*)\\t(%d+)\\t(%d+)\\t(%d+)')
    if not owner then return false end
    local kind, gain = owner:sub(1, 1), sign * weight
    sums[kind], sums.bytes = sums[kind] + gain, sums.bytes + sign * bytes
    if kind ~= 'P' then
      gains[owner] = (gains[owner] or 0) + gain
      if sign > 0 then stamps[owner] = written end
    elseif pinLimits and call('HINCRBY', totals, owner, whole(gain)) <= 0 then
      call('HDEL', totals, owner)
    end
    return true
  end

  -- Gives the line as it is, or unpinned if it would pass a limit on what is pinned.
  local function withinPinLimits(line)
    local owner, weight = line:match('^(P[^\\t]*)\\t%d+\\t(%d+)')
    if not owner then return line end
    local own = call('HGET', totals, owner) or 0
    if own + weight <= pinLimits.each and sums.P + weight <= pinLimits.all then return line end
    return (owner:find('^P"${PRINCIPAL_PREFIX}') and 'p' or 'o') .. line:sub(2)
  end

  -- A score's whole part is the weight. Its fraction ranks equals, least recently written first,
  -- by a clock that wraps round after two years. It stays clear of 0 and 1, so no rounding carries.
  local function rank()
    for kind, ranking in pairs(rankings) do
      local owners, scored, emptied = {}, {}, {}
      for owner in pairs(gains) do
        if owner:sub(1, 1) == kind then owners[#owners + 1] = owner end
      end
      for at, score in ipairs(#owners > 0 and call('ZMSCORE', ranking, unpack(owners)) or owners) do
        local owner, to = owners[at], #scored
        -- Newer servers print some scores with an exponent, so this must not split the text.
        local weight, fraction = math.modf(tonumber(score) or 0)
        weight = weight + gains[owner]
        fraction = stamps[owner] and 7.5e13 - stamps[owner] % 7e13 or fraction * 1e14
        if weight < 1 then emptied[#emptied + 1] = owner
        else scored[to + 1], scored[to + 2] = format('%d.%014d', weight, fraction), owner end
      end
      if #scored > 0 then call('ZADD', ranking, unpack(scored)) end
      if #emptied > 0 then call('ZREM', ranking, unpack(emptied)) end
    end
    gains, stamps = {}, {}
  end

  local function strike(ids, lines)
    if #ids == 0 then return end
    call('HDEL', entries, unpack(ids))
    call('ZREM', expiries, unpack(ids))
    if #lines > 0 then call('ZREM', queue, unpack(lines)) end
  end

  -- Each change is three values: the id, the line and the expiry.
  function ledger.enter(v, changes)
    if changes == 0 then return end
    local ids, replaced, byId, byExpiry, inOrder = {}, {}, {}, {}, {}
    for at = 1, changes do ids[at] = ARGV[v + 3 * at - 3] end
    for at, old in ipairs(call('HMGET', entries, unpack(ids))) do
      local id, line, expiresAt = ids[at], ARGV[v + 3 * at - 2], ARGV[v + 3 * at - 1]
      -- Another instance may have reported a later change already.
      if not old or old:match('\\t(%d+)') <= line:match('\\t(%d+)') then
        if old then
          count(old, -1)
          replaced[#replaced + 1] = old
        end
        if pinLimits then line = withinPinLimits(line) end
        local to, queued = #byId, #inOrder
        byId[to + 1], byId[to + 2] = id, line
        byExpiry[to + 1], byExpiry[to + 2] = expiresAt, id
        if count(line, 1) then inOrder[queued + 1], inOrder[queued + 2] = '0', line end
      end
    end
    if #replaced > 0 then call('ZREM', queue, unpack(replaced)) end
    if #byId == 0 then return end
    call('HSET', entries, unpack(byId))
    call('ZADD', expiries, unpack(byExpiry))
    if #inOrder > 0 then call('ZADD', queue, unpack(inOrder)) end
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
  -- function gives the weight and the owner, 0 if there is nobody, or false once an owner that it
  -- has not seen could be heavier, when the ranking must be looked at again.
  local function watchHeaviest(kind)
    local top = call('ZRANGE', rankings[kind], 0, ${OWNERS_PER_LOOK - 1}, 'REV', 'WITHSCORES')
    local owners, scores = {}, {}
    for at = 1, #top / 2 do owners[at], scores[at] = top[2 * at - 1], tonumber(top[2 * at]) end
    local unseen = scores[${OWNERS_PER_LOOK}] or 0
    return function()
      local owner, most = nil, 0
      for at = 1, #owners do
        local score = scores[at] + (gains[owners[at]] or 0)
        if score > most and score >= 1 then owner, most = owners[at], score end
        -- They are in order, and only lose weight, so none further on can be heavier.
        if most >= scores[at] then break end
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
        ahead[owner] = call('ZRANGE', queue, from, to, 'BYLEX', 'LIMIT', whole(at), whole(2 * at + 4))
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
        ids[#ids + 1], victims[#victims + 1] = line:sub(line:find('\\t[', 1, true) + 1), line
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

function ops.settle(k, v, changes, limit, principalsFirst, pinLimits)
  -- A Redis that is out of memory lets a script go on once it has begun with a removal, and
  -- eviction must go on then.
  call('DEL', root)
  local ledger = openLedger(k, pinLimits)
  ledger.enter(v, changes)
  local behind = #ledger.reclaim(whole(now)) == ${MAX_REMOVALS}
  local victims = limit and not behind and ledger.evict(limit, principalsFirst) or {}
  ledger.close()
  local sums = ledger.sums
  local more = (behind or #victims >= ${MAX_REMOVALS}) and 1 or 0
  return { victims, more, math.max(call('ZCARD', KEYS[k + 2]) - 1, 0), sums.bytes, sums.P, sums.p }
end

function ops.listEntries(k, _, from, to, limit)
  return call('ZRANGE', KEYS[k + 2], from, to, 'BYLEX', 'LIMIT', 0, limit)
end
`;
