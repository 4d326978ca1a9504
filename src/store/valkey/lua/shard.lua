-- Comes before every script that works on one shard of a window.
--
-- The shard is one hash, KEYS[2], so that it is replicated, restored and removed only whole:
--   a bucket's number   its entries, oldest first: 12 bytes of fingerprint, then a stamp
--   a stamp             the state and description of the open claim that has this stamp
--   'c' and a claim id  that claim's stamp, and how many lists of identities and of keys it has
--   'i' or 'g', a stamp and a number   one of those lists
--   'H', 'P'            the header, and the log positions that the shard is known to cover
-- A stamp is a date and a ticket. An entry is claimed while its stamp has a field, and written once
-- that field is gone, so the usual outcome of a write touches no bucket. A release removes the entries.
-- KEYS[3] sorts the open claims' stamps by date. Buckets split one by one, by linear hashing.
--
-- A list gives each fingerprint 16 bytes: its first four, and then all of it.
-- luacheck: push ignore 211 241 311 321 (each script uses only some of this)
local SHARD, OPEN = KEYS[2], KEYS[3]
local call, pack, read, find, sub = redis.call, struct.pack, struct.unpack, string.find, string.sub
local ENTRY, ENTRIES_A_BUCKET, SPLITS_MAX, RENEW_EVERY = 20, 7, 1000, 60000
-- Only format 1 wrote ERASED, in place of the identity that a tombstone removed.
local REPLICATED, UNREPLICATED, ERASED, FIRST_TICKET = 0, 1, 2, 3
local HEADER = '>I6I4I4I2I4I6I6'

local oldest, believed_until, now, lifetime = read('>I6I6I6I6', ARGV[2])
local count, base, split, ticket, cursor, swept_at, renewed_at = 0, 1, 0, FIRST_TICKET, 0, now, 0
local header = call('HGET', SHARD, 'H')
if header then
  count, base, split, ticket, cursor, swept_at, renewed_at = read(HEADER, header)
end

-- Fields and values that are yet to be written, and the buckets among them.
local writes, written, changed = {}, 0, {}

local function put(field, value)
  writes[written + 1], writes[written + 2], written = field, value, written + 2
end

local function put_bucket(field, before, after)
  count, changed[field] = count + (#after - #before) / ENTRY, after
  put(field, after)
end

local function flush()
  if written > 0 then
    call('HSET', SHARD, unpack(writes, 1, written))
    written, changed = 0, {}
  end
end

-- The list's fingerprints, their buckets' fields, and those buckets.
local function fetch(list)
  local keys, fields, low, high, pointer = {}, {}, base, 2 * base, split
  for index = 1, #list / 16 do
    local hash, key = read('<I4c12', list, index * 16 - 15)
    local number = hash % low
    keys[index], fields[index] = key, pack('<I4', number < pointer and hash % high or number)
  end
  return keys, fields, call('HMGET', SHARD, unpack(fields))
end

-- Where the key's next entry starts.
local function seek(bucket, key, from)
  local at = find(bucket, key, from, true)
  while at and at % ENTRY ~= 1 do
    at = find(bucket, key, at + 1, true)
  end
  return at
end

local descriptions = {}

-- An entry's date and kind, and its claim if that is still open.
local function examine(bucket, at)
  local date, kind = read('>I6I2', bucket, at + 12)
  if kind < FIRST_TICKET then
    return date, kind
  end
  local stamp = sub(bucket, at + 12, at + 19)
  if descriptions[stamp] == nil then
    descriptions[stamp] = call('HGET', SHARD, stamp)
  end
  if descriptions[stamp] then
    return date, nil, stamp
  end
  return date, REPLICATED
end

-- The bucket less those of the key's entries that `goes` picks by date, kind and claim.
local function without(bucket, key, goes)
  local at = seek(bucket, key, 1)
  while at do
    if goes(examine(bucket, at)) then
      bucket = sub(bucket, 1, at - 1) .. sub(bucket, at + ENTRY)
    else
      at = at + ENTRY
    end
    at = seek(bucket, key, at)
  end
  return bucket
end

-- Entries dated before this can go. Those of an open claim must stay, however short the window.
local function cutoff()
  local earliest = call('ZRANGE', OPEN, 0, 0)[1]
  return earliest and math.min(oldest, (read('>I6', earliest))) or oldest, earliest
end

-- A claim's stamp, and how many lists of identities and of keys it has here.
local function claim_by_id(id)
  local found = call('HGET', SHARD, 'c' .. id)
  if found then
    return read('>c8I2I2', found)
  end
end

local function list_field(kind, stamp, number)
  return pack('>c1c8I2', kind, stamp, number)
end

-- As `claim_by_id`, but opens the claim if need be. It is listed before any entry has its stamp.
local function open_claim(id, made_at, description)
  local stamp, lists, key_lists = claim_by_id(id)
  if stamp then
    return stamp, lists, key_lists
  end
  repeat
    ticket = ticket < 65535 and ticket + 1 or FIRST_TICKET
    stamp = pack('>I6I2', tonumber(made_at), ticket)
  until call('ZADD', OPEN, 0, stamp) == 1
  descriptions[stamp] = description
  put(stamp, description)
  return stamp, 0, 0
end

local function split_buckets(how_many)
  local fields, double = {}, 2 * base
  for index = 1, how_many do
    fields[index] = pack('<I4', split + index - 1)
  end
  local buckets = call('HMGET', SHARD, unpack(fields))
  for index = 1, how_many do
    local bucket, stay, move = buckets[index] or '', '', ''
    local run, staying = 1, true
    -- Neighbours that go the same way are copied together. The step past the end closes the last run.
    for at = 1, #bucket + 1, ENTRY do
      local stays = not staying
      if at < #bucket then
        stays = read('<I4', bucket, at) % double == split
      end
      if stays ~= staying then
        if staying then
          stay = stay .. sub(bucket, run, at - 1)
        else
          move = move .. sub(bucket, run, at - 1)
        end
        run, staying = at, stays
      end
    end
    if move ~= '' then
      put(fields[index], stay)
      put(pack('<I4', split + base), move)
    end
    split = split + 1
  end
  if split == base then
    base, split = double, 0
  end
end

-- Comes first in a script that may add the list's keys, so that no bucket is long even for a moment.
local function make_room(list)
  local splits = math.min(math.floor((count + #list / 16) / ENTRIES_A_BUCKET) - base - split, SPLITS_MAX)
  while splits > 0 do
    local how_many = math.min(splits, base - split)
    split_buckets(how_many)
    flush()
    splits = splits - how_many
  end
end

-- Every script that changes the shard ends with this.
local function close()
  local renew = math.abs(now - renewed_at) > RENEW_EVERY
  put('H', pack(HEADER, count, base, split, ticket, cursor, swept_at, renew and now or renewed_at))
  flush()
  if renew then
    call('PEXPIRE', SHARD, lifetime)
  end
end
-- luacheck: pop
