import { PAGE_BYTES } from '../../contract.js';

/** An operation that sends or gets more than this is bulk, and waits its turn. */
export const SMALL_BYTES = 8 * 1024;
/** The most that one command carries. A page fits, as does a record that holds one. */
export const PIECE_BYTES = 2 * PAGE_BYTES;
/** Starts the failure of an operation whose reply needs more room. The length follows. */
export const TOO_LARGE = 'TOOLARGE ';
/** Each piece keeps its transfer for this long. */
const TRANSFER_MS = 60_000;

/** An operation that these turn away is run again, so all that it did before must be safe to repeat. */
export const REPLIES = `
local allowance, transfer, spilled

local function requireAllowance(length)
  if length > allowance and not transfer then error('${TOO_LARGE}' .. whole(length), 0) end
end

-- What stands in a reply for these bytes: themselves, or false if they are to be fetched in pieces.
local function outgoing(bytes)
  requireAllowance(#bytes)
  if #bytes <= allowance then return bytes end
  call('SET', transfer, bytes, 'PX', '${TRANSFER_MS}')
  spilled = #bytes
  return false
end
`;

/** A transfer is a string that holds one operation's values, or its reply, while they travel. */
export const BULK = `
function ops.upload(k, v, from)
  if call('STRLEN', KEYS[k]) ~= from then error('a transfer was cut off', 0) end
  call('APPEND', KEYS[k], ARGV[v])
  call('PEXPIRE', KEYS[k], '${TRANSFER_MS}')
end

function ops.download(k, _, from, length, last)
  local piece = call('GETRANGE', KEYS[k], whole(from), whole(from + length - 1))
  if #piece < length then error('a transfer was cut off', 0) end
  if last then call('UNLINK', KEYS[k]) else call('PEXPIRE', KEYS[k], '${TRANSFER_MS}') end
  return piece
end

function ops.withLargeReply(k, v, name, ...)
  allowance = ${PIECE_BYTES}
  return ops[name](k, v, ...)
end

-- Keys: the transfer, and then the operation's. "lengths" are those of the uploaded values.
function ops.transfer(k, _, lengths, name, ...)
  local v, uploaded, at = #ARGV + 1, call('GETDEL', KEYS[k]) or '', 0
  for index, length in ipairs(lengths) do
    ARGV[v + index - 1], at = uploaded:sub(at + 1, at + length), at + length
  end
  if at ~= #uploaded then error('a transfer was cut off', 0) end
  transfer, spilled = KEYS[k], 0
  local result = ops.withLargeReply(k + 1, v, name, ...)
  return { spilled, result or 0 }
end
`;
