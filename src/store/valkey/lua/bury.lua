-- Replaces all that the shard has of each key with a tombstone's mark.
-- With dates, a key that was written after its date is spared. With a claim, that holds the keys.
local list, dates, id, made_at, description = unpack(ARGV, 3)
make_room(list)
local stamp
if id then
  local lists, grave_lists
  stamp, lists, grave_lists = open_claim(id, made_at, description)
  put(list_field('g', stamp, grave_lists + 1), list)
  put('c' .. id, pack('>c8I2I2', stamp, lists, grave_lists + 1))
end

local keys, fields, buckets = fetch(list)
local mark = pack('>I6I2', now, BURIED)
for index, key in ipairs(keys) do
  local bucket, spared = changed[fields[index]] or buckets[index] or '', false
  local buried_at = dates ~= '' and read('>I6', dates, index * 6 - 5)
  local rest = without(bucket, key, function(date, kind)
    spared = spared or (buried_at and is_written(date, kind) and date >= oldest and date > buried_at)
    return true
  end)
  if not spared then
    put_bucket(fields[index], bucket, rest .. key .. mark .. (stamp and key .. stamp or ''))
  end
end
close()
