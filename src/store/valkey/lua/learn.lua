-- Adds identities from the log, each with its date, unless a mark or a better entry stands against it.
make_room(ARGV[3])
local keys, fields, buckets = fetch(ARGV[3])
for index, key in ipairs(keys) do
  local bucket, learnt_at = changed[fields[index]] or buckets[index] or '', read('>I6', ARGV[4], index * 6 - 5)
  local opposed = false
  local rest = without(bucket, key, function(date, kind)
    opposed = opposed or (kind == BURIED and date >= oldest) or (kind == REPLICATED and date >= learnt_at)
    return kind ~= nil
  end)
  if not opposed then
    put_bucket(fields[index], bucket, rest .. key .. pack('>I6I2', learnt_at, REPLICATED))
  end
end
close()
