-- Looks each identity of a list up, and holds it as the probe says.
-- Returns the twins, each as a position, a kind and a date or claim, and then those claims.
local id, made_at, description, probe, list = unpack(ARGV, 3)
local SAME_BATCH, CLAIMED = 2, 3
local only_looks = probe == 'look'

-- Once the lease is out the claim may have been looked up in the log, and be remembered for what
-- it held then. What it came to hold later would be remembered unseen.
if (call('TIME')[1] + 2) * 1000 > read('>I6', description, 2) then
  return redis.error_reply('LATE the claim has outlived its lease')
end

local stamp, lists, key_lists
if not only_looks then
  make_room(list)
  stamp, lists, key_lists = open_claim(id, made_at, description)
end
local keys, fields, buckets = fetch(list)
local expired_before = cutoff()
local twins, reply, numbers, not_held = {}, { '' }, {}, nil

-- Reports the key's twins. Returns whether to hold it.
local function weigh(index, bucket, key, at)
  local newest, best_kind, claims = 0, ERASED, nil
  while at do
    local date, kind, claim = examine(bucket, at)
    if claim then
      claims = claims or {}
      claims[#claims + 1] = claim
    elseif date >= oldest and date <= believed_until and (kind < best_kind or kind == best_kind and date > newest) then
      newest, best_kind = date, kind
    end
    at = seek(bucket, key, at + ENTRY)
  end
  local holds = true
  if best_kind ~= ERASED then
    twins[#twins + 1] = pack('>I2BI6', index - 1, best_kind, newest)
    holds = probe == 'all' or (probe == 'strict' and best_kind == UNREPLICATED)
  end
  for _, claim in ipairs(claims or {}) do
    holds = holds and claim ~= stamp and probe ~= 'lenient'
    if claim ~= stamp and not numbers[claim] then
      reply[#reply + 1] = descriptions[claim]
      numbers[claim] = #reply - 2
    end
    twins[#twins + 1] = pack('>I2BI6', index - 1, claim == stamp and SAME_BATCH or CLAIMED, numbers[claim] or 0)
  end
  return holds
end

for index = 1, #keys do
  local key, field = keys[index], fields[index]
  local bucket = changed[field] or buckets[index] or ''
  local at = find(bucket, key, 1, true)
  if at and not weigh(index, bucket, key, seek(bucket, key, at)) or only_looks then
    not_held = not_held or {}
    not_held[index] = true
  else
    local from, size = 1, #bucket
    while from < size and read('>I6', bucket, from + 12) < expired_before do
      from = from + ENTRY
    end
    -- This is `put_bucket`, without the cost of two calls for each identity.
    bucket = (from > 1 and sub(bucket, from) or bucket) .. key .. stamp
    count, changed[field] = count + 1 - (from - 1) / ENTRY, bucket
    writes[written + 1], writes[written + 2], written = field, bucket, written + 2
  end
end

reply[1] = table.concat(twins)
if only_looks then
  return reply
end

if not_held then
  local held = {}
  for index = 1, #keys do
    if not not_held[index] then
      held[#held + 1] = sub(list, index * 16 - 15, index * 16)
    end
  end
  list = table.concat(held)
end
if list ~= '' then
  lists = lists + 1
  put(list_field('i', stamp, lists), list)
end
put('c' .. id, pack('>c8I2I2', stamp, lists, key_lists))
close()
return reply
