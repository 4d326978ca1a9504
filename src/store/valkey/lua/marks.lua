-- Comes before every script that changes marks, after shard.lua.
--
-- KEYS[4] has the marks about this shard's keys, each under its address. src/store/format/windows.rs
-- gives their layout, and `Mark::merged` in src/dedup/floor.rs is the rule that `merged` repeats.
local MARKS, PLACE, NO_PLACE, NOBODY = KEYS[4], '>i4I4I4I6', -2, string.rep('\0', 12)

local function follows_or_is(mark, other)
  local partition, high, low, date = read(PLACE, mark)
  local other_partition, other_high, other_low, other_date = read(PLACE, other)
  if partition == NO_PLACE or other_partition == NO_PLACE then
    return other_partition == NO_PLACE
  end
  local ahead, later = (high - other_high) * 2 ^ 32 + (low - other_low), date - other_date
  if partition >= 0 and partition == other_partition then
    return ahead > 0 or (ahead == 0 and later >= 0)
  end
  return later > 0 or (later == 0 and ahead >= 0)
end

local function merged(old, new)
  local head = sub(follows_or_is(new, old) and new or old, 1, 30)
  if read('>i4', head) == NO_PLACE and sub(old, 19, 30) ~= sub(new, 19, 30) then
    head = sub(head, 1, 18) .. NOBODY
  end
  local old_until, old_date = read('>I6I6', old, 31)
  local new_until, new_date = read('>I6I6', new, 31)
  return head .. pack('>I6I6', math.max(old_until, new_until), math.max(old_date, new_date))
end

local function merge_mark(address, mark)
  local old = call('HGET', MARKS, address)
  call('HSET', MARKS, address, old and merged(old, mark) or mark)
end

-- Marks last as long as their shard, which the sweep sees to. This is for those that it never meets.
local function keep_marks()
  call('PEXPIRE', MARKS, lifetime + RENEW_EVERY)
end
