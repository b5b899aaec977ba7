import { MAX_REMOVALS } from './script.js';

/**
 * Lua for the accounts of one share in one shard: `../memory/share.ts`, in Redis's structures.
 * Redis expires a record by itself, and its entry stays in the accounts until it is reclaimed.
 * `docs/redis.md` lists the keys.
 */
export const LEDGER = `
local removals = 0

local function openShare(name)
  local base = root .. name .. ':'
  local ledger, expiries = base .. 'ledger', base .. 'expiries'
  local share = { ledger = ledger, expiries = expiries }

  function share.record(id) return base .. 'record:' .. id end
  function share.queue(owner) return base .. 'owner:' .. owner end
  function share.members(session) return base .. 'session:' .. session end
  local function ranking(kind) return base .. 'ranking:' .. kind end

  function share.entry(id)
    local entry = call('HGET', ledger, id)
    return entry and cjson.decode(entry)
  end

  -- The weight that is pinned, and the weight that each kind of owner could lose.
  function share.weights()
    local totals = call('HMGET', ledger, 'pinned', 'principals', 'others')
    return tonumber(totals[1]) or 0, tonumber(totals[2]) or 0, tonumber(totals[3]) or 0
  end

  local function count(entry, sign)
    call('HINCRBY', ledger, entry.pinned and 'pinned' or entry.kind, sign * entry.weight)
    call('HINCRBY', ledger, 'bytes', sign * entry.bytes)
  end

  -- Takes an entry out of the accounts, and leaves its record and its place in its session.
  function share.detach(id, entry)
    count(entry, -1)
    call('HDEL', ledger, id)
    call('ZREM', expiries, id)
    call('ZREM', share.queue(entry.owner), id)
    if entry.pinned then return end
    local left = call('ZINCRBY', ranking(entry.kind), -entry.weight, entry.owner)
    if tonumber(left) < 1 then call('ZREM', ranking(entry.kind), entry.owner) end
  end

  function share.remove(id)
    local entry = share.entry(id)
    removals = removals + 1
    call('UNLINK', share.record(id))
    if not entry then return call('ZREM', expiries, id) end
    share.detach(id, entry)
    if entry.session then call('ZREM', share.members(entry.session), id) end
  end

  function share.attach(id, entry)
    local turn = call('HINCRBY', ledger, 'turn', 1)
    count(entry, 1)
    call('HSET', ledger, id, cjson.encode(entry))
    call('ZADD', expiries, entry.expiresAt, id)
    call('ZADD', share.queue(entry.owner), entry.pinned and 'inf' or turn, id)
    keepUntil(share.queue(entry.owner), entry.expiresAt)
    if entry.session then
      call('ZADD', share.members(entry.session), 'NX', turn, id)
      keepUntil(share.members(entry.session), entry.expiresAt)
    end

    -- A score's whole part is the weight. Its fraction ranks equals, least recently written first.
    local weight = math.floor(call('ZSCORE', ranking(entry.kind), entry.owner) or 0)
    if not entry.pinned then weight = weight + entry.weight end
    if weight > 0 then
      call('ZADD', ranking(entry.kind), weight + 0.75 - (turn % 2 ^ 40) / 2 ^ 41, entry.owner)
    end

    -- These must agree, so they expire together, with the last record.
    local horizon = math.max(call('PEXPIRETIME', ledger), entry.expiresAt)
    for _, key in ipairs({ ledger, expiries, ranking('principals'), ranking('others') }) do
      call('PEXPIREAT', key, horizon)
    end
    call('SADD', shares, name)
    keepUntil(shares, horizon)
  end

  -- Removes one entry that has expired by that instant, if there is any.
  function share.reclaimOne(instant)
    if removals >= ${MAX_REMOVALS} then return false end
    local id = call('ZRANGE', expiries, '-inf', instant, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if id then share.remove(id) end
    return id ~= nil
  end

  function share.evictOne(principalsFirst)
    if removals >= ${MAX_REMOVALS} then return false end
    -- Owners with no principal cost nothing to invent, so against a principal they weigh as one.
    local _, _, others = share.weights()
    local heaviest = call('ZRANGE', ranking('principals'), -1, -1, 'WITHSCORES')
    local toMatch = principalsFirst and 1 or math.floor(heaviest[2] or 0)
    local ranked = ranking(others >= toMatch and 'others' or 'principals')
    local owner = call('ZRANGE', ranked, -1, -1)[1]
    if not owner then return false end

    local id = call('ZRANGE', share.queue(owner), '-inf', '(inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
    -- Where Redis has evicted a part of the accounts, each pass still shortens them.
    if not id then return call('ZREM', ranked, owner) end
    call('ZREM', share.queue(owner), id)
    share.remove(id)
    return true
  end

  return share
end
`;
