-- Removes expired entries from as many buckets as are due, so that all are visited in ARGV[3] milliseconds.
-- Returns the number of entries, whether more buckets are due, and the oldest open claim.
local BUCKETS_MAX = 1000
local period, buckets_in_all = tonumber(ARGV[3]), base + split

-- Marks are swept at the same pace, a little late: replicas' clocks differ. The field 'M' has how
-- many are still due, and the cursor. Returns whether any are.
local function sweep_marks(share)
  local state, marks = call('HGET', SHARD, 'M') or pack('>I4', 0) .. '0', call('HLEN', KEYS[4])
  local left = math.min(read('>I4', state) + math.ceil(marks * share), marks)
  call('PEXPIRE', KEYS[4], lifetime + RENEW_EVERY)
  if left == 0 then
    return false
  end
  local count_now = math.min(left, 4 * BUCKETS_MAX)
  local scan = call('HSCAN', KEYS[4], sub(state, 5), 'COUNT', count_now)
  for at = 1, #scan[2], 2 do
    if read('>I6', scan[2][at + 1], 37) < oldest - (believed_until - now) then
      call('HDEL', KEYS[4], scan[2][at])
    end
  end
  put('M', pack('>I4', left - count_now) .. scan[1])
  return left > count_now
end

if not header and call('EXISTS', KEYS[4]) == 0 then
  return { 0, 0, '' }
end
local expired_before, earliest = cutoff()
local description = earliest and call('HGET', SHARD, earliest)
if earliest and not description then
  call('ZREM', OPEN, earliest)
end
call('PEXPIRE', OPEN, lifetime)

swept_at = math.min(math.max(swept_at, now - period), now)
local due = math.floor(buckets_in_all * (now - swept_at) / period)
local fields = {}
for index = 1, math.min(due, BUCKETS_MAX) do
  cursor = (cursor + 1) % buckets_in_all
  fields[index] = pack('<I4', cursor)
end
swept_at = swept_at + math.ceil(period * #fields / buckets_in_all)
local more_marks = sweep_marks(#fields / buckets_in_all)

for index, bucket in ipairs(#fields > 0 and call('HMGET', SHARD, unpack(fields)) or {}) do
  if bucket then
    local kept, run = '', 1
    for at = 1, #bucket, ENTRY do
      if read('>I6', bucket, at + 12) < expired_before then
        kept, run = kept .. sub(bucket, run, at - 1), at + ENTRY
      end
    end
    if run > #bucket and kept == '' then
      count = count - #bucket / ENTRY
      call('HDEL', SHARD, fields[index])
    elseif run > 1 then
      put_bucket(fields[index], bucket, kept .. sub(bucket, run))
    end
  end
end
close()
return { count, (due > BUCKETS_MAX or more_marks) and 1 or 0, description or '' }
