-- Settles what a claim holds in this shard.
-- `state` replaces the start of its description, or is the date of what was found.
-- If `only_in` is not empty, the claim must be in that state.
local id, action, state, only_in = unpack(ARGV, 3)
local stamp, lists, key_lists = claim_by_id(id)
if not stamp then
  return {}
end
local description = call('HGET', SHARD, stamp)
if only_in ~= '' and sub(description, 1, 1) ~= only_in then
  return {}
end
descriptions[stamp] = description

local function is_replicated(bucket, key)
  return without(bucket, key, function(date, kind)
    return kind == REPLICATED and date >= oldest
  end) ~= bucket
end

-- Removes the claim's entries for the keys of its lists. With `replacement`, each gets that stamp
-- instead: if it `yields`, only where the shard has no replicated one.
local function restamp(kind, how_many, replacement, yields)
  for number = 1, how_many do
    local keys, fields, buckets = fetch(call('HGET', SHARD, list_field(kind, stamp, number)))
    for index, key in ipairs(keys) do
      local bucket = changed[fields[index]] or buckets[index] or ''
      local at = seek(bucket, key .. stamp, 1)
      if at then
        local rest = sub(bucket, 1, at - 1) .. sub(bucket, at + ENTRY)
        local stays = replacement and not (yields and is_replicated(rest, key))
        put_bucket(fields[index], bucket, stays and rest .. key .. replacement or rest)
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

local function joined_lists(kind, how_many)
  local found = {}
  for number = 1, how_many do
    found[number] = call('HGET', SHARD, list_field(kind, stamp, number))
  end
  return table.concat(found)
end

if action == 'doubt' or action == 'join' or action == 'expire' then
  call('HSET', SHARD, stamp, state .. sub(description, #state + 1))
  return action == 'expire' and { joined_lists('i', lists), joined_lists('g', key_lists) } or {}
end

-- The floors of the claim's keys rise to this moment, as `Settlement::raises_floors` says.
local is_turned_down = action == 'release' and string.byte(description) == 0
if action ~= 'remember' and action ~= 'found' and not is_turned_down and key_lists > 0 then
  local keys, mark = joined_lists('g', key_lists), pack(PLACE .. 'c12I6I6', NO_PLACE, 0, 0, 0, NOBODY, now, now)
  for at = 1, #keys, 16 do
    merge_mark(sub(keys, at + 4, at + 15), mark)
  end
  keep_marks()
end
if action == 'unplaced' then
  return {}
end

local count_before = count
restamp('g', key_lists)
drop_lists('g', key_lists)
if action == 'release' then
  restamp('i', lists)
elseif action == 'unreplicated' then
  restamp('i', lists, sub(stamp, 1, 6) .. pack('>I2', UNREPLICATED), true)
elseif action == 'found' then
  restamp('i', lists, state .. pack('>I2', REPLICATED))
end
drop_lists('i', lists)
call('HDEL', SHARD, stamp, 'c' .. id)
call('ZREM', OPEN, stamp)
if count ~= count_before then
  close()
end
return {}
