-- Settles what a claim holds in this shard.
-- `state` replaces the start of its description. If `only_in` is not empty, the claim must be in that state.
local id, action, state, only_in = unpack(ARGV, 3)
local stamp, lists, grave_lists = claim_by_id(id)
if not stamp then
  return {}
end
local description = call('HGET', SHARD, stamp)
if only_in ~= '' and sub(description, 1, 1) ~= only_in then
  return {}
end
descriptions[stamp] = description

-- Removes the claim's entries for the keys of its lists. With `replacement`, each gets that stamp instead.
local function restamp(kind, how_many, replacement)
  for number = 1, how_many do
    local keys, fields, buckets = fetch(call('HGET', SHARD, list_field(kind, stamp, number)))
    for index, key in ipairs(keys) do
      local bucket = changed[fields[index]] or buckets[index] or ''
      local at = seek(bucket, key .. stamp, 1)
      if at then
        local rest = sub(bucket, 1, at - 1) .. sub(bucket, at + ENTRY)
        put_bucket(fields[index], bucket, replacement and rest .. key .. replacement or rest)
      end
    end
    flush()
  end
end

local function drop_lists(kind, how_many)
  for number = 1, how_many do
    call('HDEL', SHARD, list_field(kind, stamp, number))
  end
end

if action == 'doubt' or action == 'expire' then
  call('HSET', SHARD, stamp, state .. sub(description, #state + 1))
  local held = {}
  for number = 1, action == 'expire' and lists or 0 do
    held[number] = call('HGET', SHARD, list_field('i', stamp, number))
  end
  return held
end

-- A tombstone's hold must be gone before the claim can justify a drop.
local count_before = count
restamp('g', grave_lists)
drop_lists('g', grave_lists)
if action == 'join' then
  put(stamp, state .. sub(description, #state + 1))
  put('c' .. id, pack('>c8I2I2', stamp, lists, 0))
  close()
  return {}
end

if action == 'release' then
  restamp('i', lists)
elseif action == 'unreplicated' then
  restamp('i', lists, sub(stamp, 1, 6) .. pack('>I2', UNREPLICATED))
end
drop_lists('i', lists)
call('HDEL', SHARD, stamp, 'c' .. id)
call('ZREM', OPEN, stamp)
if count ~= count_before then
  close()
end
return {}
