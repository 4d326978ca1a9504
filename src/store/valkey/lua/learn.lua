-- Adds identities, each with its date, unless a better entry is there. ARGV[5] says what they are:
-- 'replicated', 'unreplicated', or 'seen' to date only replicated ones afresh.
-- Returns those that were known, each as a position, 1 if it was written and 2 if replicated too,
-- and its latest claim's date.
local list, dates, mode = unpack(ARGV, 3)
local new_kind, known = mode == 'unreplicated' and UNREPLICATED or REPLICATED, {}
make_room(list)
local keys, fields, buckets = fetch(list)
for index, key in ipairs(keys) do
  local bucket, new_date = changed[fields[index]] or buckets[index] or '', read('>I6', dates, index * 6 - 5)
  local opposed, was_written, was_replicated, claimed_at = new_date < oldest or new_date > now, false, false, nil
  local rest = without(bucket, key, function(date, kind)
    if not kind then
      claimed_at = math.max(claimed_at or 0, date)
    elseif date >= oldest then
      was_written, was_replicated = true, was_replicated or kind == REPLICATED
      opposed = opposed or kind == ERASED or kind < new_kind or (kind == new_kind and date >= new_date)
    end
    return kind ~= nil
  end)
  if was_written or claimed_at then
    local proof = was_replicated and 2 or was_written and 1 or 0
    known[#known + 1] = pack('>I2BBI6', index - 1, proof, claimed_at and 1 or 0, claimed_at or 0)
  end
  if not opposed and (mode ~= 'seen' or was_replicated) then
    put_bucket(fields[index], bucket, rest .. key .. pack('>I6I2', new_date, new_kind))
  end
end
close()
return table.concat(known)
